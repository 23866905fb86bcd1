"""The networks and estimators that can be audited, and their saved weights."""
