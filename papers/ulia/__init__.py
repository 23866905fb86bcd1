"""ULIA, the label inference attack on federated unlearning (arXiv 2508.06789), re-examined."""
