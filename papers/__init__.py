"""The three papers, re-examined: their specs, and the tables that their pages show."""
