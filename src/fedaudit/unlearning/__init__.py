"""Deletion requests, and the methods by which a trained federation honours them."""
