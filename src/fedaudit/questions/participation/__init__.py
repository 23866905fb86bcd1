"""The participation game: federations with the target client, and the same without it."""
