"""Completes an answer that was cut short to a valid value."""

from rabbet._schemas.closing.closers import Closers

__all__ = ["Closers"]
