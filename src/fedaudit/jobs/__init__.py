"""Running jobs: the cache, worker processes, Ray, and what it will all cost."""
