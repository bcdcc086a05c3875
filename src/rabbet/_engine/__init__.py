"""Tokens in, tokens out. Knows no chat and no JSON."""
