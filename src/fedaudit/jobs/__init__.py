"""Jobs, their cache, and where they run: this process, a local pool or a Ray cluster."""
