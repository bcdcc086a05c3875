"""The Responses API. Start at `routes.py`."""
