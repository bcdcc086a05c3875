"""Builds the grammar of a turn."""
