"""Find out what a federation leaks, to whom, and what a defence would cost."""
