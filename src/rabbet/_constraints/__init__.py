"""What may come next, over any vocabulary. Nothing else imports `llguidance`."""
