"""Training of the bone network."""
