"""One file or folder per model, with loading and saving."""
