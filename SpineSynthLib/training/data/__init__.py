"""Training cases: sources, preprocessing and pseudo-labels."""
