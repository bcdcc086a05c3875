"""JSON text: scanning it as it grows, pointers into it, and finding it in prose."""
