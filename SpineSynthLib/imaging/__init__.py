"""Volumes with their geometry: reading, writing and resampling."""
