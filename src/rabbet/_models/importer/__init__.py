"""Safetensors become a GGUF, without torch."""
