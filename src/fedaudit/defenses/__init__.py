"""Defences, one a file. Each is a hook in training, in aggregation or at query time."""
