"""What a report says, in words and tables, whatever the format that shows it."""
