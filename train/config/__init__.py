"""The settings of a training run: each flag declared once, and one function that merges their sources."""
