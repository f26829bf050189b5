"""Scoring a model on text, for the scripts and for validation in training."""
