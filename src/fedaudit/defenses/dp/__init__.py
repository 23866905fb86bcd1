"""What the defences that clip and add noise have in common."""
