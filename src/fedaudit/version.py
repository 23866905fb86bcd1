"""The product version, which reports record and cache keys include."""

__version__ = "0.3.0"
