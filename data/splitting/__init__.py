"""Training, validation and test splits that share no text."""
