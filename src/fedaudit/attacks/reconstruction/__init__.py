"""Attacks that rebuild training records from an update."""
