"""MEGABYTE's blocks of bytes."""
