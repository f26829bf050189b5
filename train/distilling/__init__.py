"""The stages of `longzoo distill`, and its report."""
