"""AugMixCloak (arXiv 2505.07149): a query that looks like a training image is disguised."""
