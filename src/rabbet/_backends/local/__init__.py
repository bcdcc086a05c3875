"""Answers turns with a model in this process."""
