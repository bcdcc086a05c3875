"""Speculative decoding: proposers draft the next tokens, so that one forward pass can verify several.

A draft never chooses a token. Each position is sampled as usual, and a draft token counts only if it matches.
"""
