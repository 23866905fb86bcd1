"""Rounds of federated training: simulated, or read back from a recording."""
