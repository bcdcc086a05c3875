"""How replies are marked up: the stream parser, and the grammar of a turn."""
