"""The training scripts: `lm` for any causal model, and one per paper."""
