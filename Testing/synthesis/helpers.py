"""Test doubles for the generator's sampling."""

import torch


def draw_independent_masks(generator, sample_count, seed):
    """Replace `sampling.draw_sample_masks` with plain dropout masks."""
    return generator.sample_dropout_masks(sample_count, torch.Generator().manual_seed(seed))
