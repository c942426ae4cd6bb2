"""Patch sampling, spatial augmentation and MR simulation."""
