"""Recordings of a run with a server: written round by round, and read back as the same rounds."""
