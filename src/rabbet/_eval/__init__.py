"""Evaluation: rows with expected values in, accuracy by field out."""
