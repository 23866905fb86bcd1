"""Attacks, one a file. Each observes through a view, and later scores what it observed."""
