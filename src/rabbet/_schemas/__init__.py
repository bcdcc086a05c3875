"""A JSON Schema becomes a grammar and a validator."""
