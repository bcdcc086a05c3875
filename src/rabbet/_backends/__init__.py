"""A turn goes in, and events come out."""
