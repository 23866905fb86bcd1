"""The speed of fedaudit's simulator against Flower's own, on the same cores and the same steps."""
