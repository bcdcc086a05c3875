"""Messages become a prompt."""
