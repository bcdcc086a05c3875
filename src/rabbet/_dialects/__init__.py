"""How each model family marks up reasoning and tool calls: detection, the grammar of a turn, and the parser."""
