"""Regressing an update on the gradients of given records, apart from any game."""
