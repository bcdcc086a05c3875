"""Llama-architecture safetensors become a Q8_0 GGUF, without torch."""
