"""One module per subject. Every `@benchmark` in this folder is found without further registration."""
