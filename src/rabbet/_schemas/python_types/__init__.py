"""A Python type as two JSON Schemas: the ordinary one that a model is shown, and one as wide as the type itself."""
