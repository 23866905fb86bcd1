"""Turns scores and truth into figures with intervals. Nothing else computes a metric."""
