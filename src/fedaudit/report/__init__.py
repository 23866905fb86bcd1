"""An audit's results as terminal text, JSON, CSV, Markdown and one HTML page."""
