"""The terminal chat. Only `command` is imported before it runs, so the rest may import what is slow."""
