"""Auditing the recording of a real run at one site, and joining the sites' results."""
