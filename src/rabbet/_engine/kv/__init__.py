"""The KV cache: prefix caching, offload and snapshots."""
