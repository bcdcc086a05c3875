"""Prints compiled rules as a GBNF grammar, for programs that run llama.cpp themselves."""
