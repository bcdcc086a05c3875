"""Prints compiled rules as a Lark grammar for llguidance."""
