"""Evaluations. Each is a script and an importable module."""
