"""Reading records from the files that people have, and sharing them out among clients."""
