"""Long runs of many requests."""
