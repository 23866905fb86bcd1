"""One reader for each layout in which people hold their records."""
