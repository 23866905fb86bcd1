"""The audit: its spec, a game for each question, the jobs that they need, and the verdict."""
