"""Metric privacy in federated learning (arXiv 2502.01352)."""
