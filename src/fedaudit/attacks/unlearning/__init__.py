"""Attacks that infer what a deletion request was about from the models before and after it."""
