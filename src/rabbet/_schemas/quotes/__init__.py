"""Strings that are passages of the user's text: where they are, and what may be written of them."""
