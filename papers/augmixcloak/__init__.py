"""AugMixCloak, the query-time defence (arXiv 2505.07149), re-examined."""
