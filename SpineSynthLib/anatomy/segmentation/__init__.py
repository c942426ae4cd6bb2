"""Segmentation of the generator's outputs into bone, vertebra instances and levels."""
