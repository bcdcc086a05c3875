"""Several models in one memory budget: which one a name means, and when each is loaded and unloaded."""
