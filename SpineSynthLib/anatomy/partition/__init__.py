"""Partition of a vertebra into body and posterior elements."""
