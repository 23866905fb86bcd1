"""Attacks that ask whether a client took part in a federation."""
