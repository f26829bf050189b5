"""RAMba's settings, model types and rows."""
