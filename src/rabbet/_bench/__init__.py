"""Times OpenAI-compatible servers on the same requests."""
