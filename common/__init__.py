"""What every command shares: the user error, messages, flags and devices."""
