"""What a row means: its prompt, its id and its own settings."""
