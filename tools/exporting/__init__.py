"""The formats that `longzoo convert` writes for other programs."""
