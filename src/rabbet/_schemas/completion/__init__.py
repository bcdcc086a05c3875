"""Completes an answer that was cut short to a valid value."""

from rabbet._schemas.completion.closers import Completers

__all__ = ["Completers"]
