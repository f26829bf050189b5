"""Our folders and state files, and other programs' configs and weight names."""
