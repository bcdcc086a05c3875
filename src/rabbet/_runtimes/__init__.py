"""Implementations of the engine's `Runtime`."""
