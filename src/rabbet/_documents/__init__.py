"""PDF, Word and Excel files become text. A long text is split into parts, and the values of those are merged."""
