"""Guesses the next tokens, so that one forward pass can confirm several.

Guesses never choose a token. Each position is sampled as usual, and a guess only counts if it matches.
"""
