"""Reads a JSON Schema of any draft, from a dict or a file, into one normalised graph of nodes."""
