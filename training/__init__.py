"""From settings to a finished run. Start reading at loop.py and step.py."""
