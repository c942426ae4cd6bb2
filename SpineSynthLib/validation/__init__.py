"""Algorithms that compare results with landmarks and reference volumes."""
