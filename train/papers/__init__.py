"""What one paper's script alone needs."""
