"""Training data, the phantom, MR simulation, losses and the trainer."""
