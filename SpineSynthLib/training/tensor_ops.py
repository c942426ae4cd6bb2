"""Operations on (patches, z, y, x) tensors with per-patch parameters. None of them synchronises the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.synthesis.device import copy_to_device

SKELETON_BLUR_COUNT = 3


def broadcast_per_patch(values: ArrayLike, patches: Tensor) -> Tensor:
    """Return one value per patch as a (patches, 1, 1, 1) tensor on the device of `patches`."""
    return copy_to_device(np.asarray(values, np.float32), patches).view(-1, 1, 1, 1)


def gather_per_patch(tables: ArrayLike, indices: Tensor) -> Tensor:
    """Look up each patch's int64 `indices` in its row of the (patches, entries) `tables`."""
    return copy_to_device(np.asarray(tables, np.float32), indices).gather(1, indices.flatten(1)).view(indices.shape)


def sample_noise(shape: Sequence[int], reference: Tensor, random: torch.Generator) -> Tensor:
    """Return standard normal noise of `shape` on the device of `reference`."""
    return torch.randn(tuple(shape), generator=random, device=reference.device)


def sample_smooth_field(patches: Tensor, correlation_voxels: float, random: torch.Generator) -> Tensor:
    """Return smooth noise with the shape of `patches`; see `make_smooth_noise`."""
    return make_smooth_noise(
        lambda grid_shape: sample_noise([len(patches), *grid_shape], patches, random),
        patches.shape[1:],
        correlation_voxels,
    )


def make_smooth_noise(
    sample_white_noise: Callable[[list[int]], Tensor], shape: Sequence[int], correlation_voxels: float | Sequence[float]
) -> Tensor:
    """Return (patches, *shape) noise with a standard deviation of about 1, interpolated from a coarse grid.

    The grid's spacing is `correlation_voxels`. `sample_white_noise` returns (patches, z, y, x) noise for a zyx shape.
    """
    coarse = 1.7 * sample_white_noise((np.ceil(np.divide(shape, correlation_voxels)).astype(int) + 1).tolist())
    return functional.interpolate(coarse[:, None], tuple(shape), mode="trilinear", align_corners=True)[:, 0]


def blur_patches(patches: Tensor, tap: Tensor | float) -> Tensor:
    """Filter `patches` by [tap, 1 - 2 * tap, tap] along each axis. A negative `tap` sharpens."""
    patches = functional.pad(patches[:, None], [1] * 6, "replicate")[:, 0]
    for axis in (1, 2, 3):
        before, middle, after = (patches.narrow(axis, start, patches.shape[axis] - 2) for start in range(3))
        patches = middle.lerp(before.lerp(after, 0.5), 2 * tap)
    return patches


def find_skeleton(masks: Tensor) -> Tensor:
    """Return the voxels of boolean `masks` where the blurred mask has a local maximum along at least two axes."""
    blurred = masks.float()
    for _ in range(SKELETON_BLUR_COUNT):
        blurred = blur_patches(blurred, 0.3)
    maximum_count = torch.zeros_like(masks, dtype=torch.uint8)
    for axis in (1, 2, 3):
        is_rising, inner_size = blurred.diff(dim=axis) > 0, masks.shape[axis] - 2
        maximum_count.narrow(axis, 1, inner_size).add_(
            is_rising.narrow(axis, 0, inner_size) & ~is_rising.narrow(axis, 1, inner_size)
        )
    return masks & (maximum_count >= 2)
