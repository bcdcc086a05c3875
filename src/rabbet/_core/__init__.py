"""Frozen, typed data that every layer shares."""
