"""Retrieval tasks: needles hidden in a haystack of text."""
