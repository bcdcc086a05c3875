"""The HTTP server. `openai/` is one API; the other modules are the path that every API shares."""
