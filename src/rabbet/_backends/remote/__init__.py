"""Answers turns through an OpenAI-compatible server."""
