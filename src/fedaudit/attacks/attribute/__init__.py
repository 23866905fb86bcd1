"""Attacks on a hidden column of a record that is otherwise known."""
