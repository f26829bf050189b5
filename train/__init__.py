"""The training scripts, one per paper."""
