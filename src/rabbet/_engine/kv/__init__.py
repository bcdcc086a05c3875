"""The KV cache: prefix matching, offload and snapshots."""
