"""What `doctor`, `gpu-check` and `tune` run."""
