"""A Flower app for three sites."""
