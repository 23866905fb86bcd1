"""A recorded run as a source, seen from one of its sites."""
