"""Putting a claimed ε to the test, with attacks that give a lower bound on it."""
