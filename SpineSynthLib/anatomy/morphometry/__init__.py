"""Measurement of vertebrae, end plates and spinal curves."""
