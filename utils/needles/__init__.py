"""Retrieval tasks, needles hidden in a haystack of text: their rows, their scoring and RAMba's training settings."""
