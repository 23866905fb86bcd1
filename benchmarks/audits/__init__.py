"""Whole audits through the command line: time, memory, the estimate, and a repeated run."""
