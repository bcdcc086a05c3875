"""Parses a reply's tokens into text, channels and tool calls."""
