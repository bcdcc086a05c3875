"""Language-model conversations on your own machine."""
