"""What a run in chunks and its trajectory share: the chunks' files, their held-out rows and the saved models."""
