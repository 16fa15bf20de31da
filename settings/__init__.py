"""What a user can ask for, in flags and config files."""
