"""Training of the network that partitions vertebrae."""
