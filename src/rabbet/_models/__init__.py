"""A model's name becomes files on disk."""
