"""From image files to pixels of one size, depth and number of channels."""
