"""Measurements of speed and memory, which are too slow and too noisy to be tests."""
