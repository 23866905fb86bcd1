"""The conditions that a verdict rests on, a topic to a file."""
