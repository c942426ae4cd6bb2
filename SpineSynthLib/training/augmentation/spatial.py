"""Patch extraction under smooth spatial warps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.synthesis.device import copy_to_device
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.tissues import ALL_CLASSES

Shape = tuple[int, int, int]
Warp = Callable[[Array], Array]
"""Maps (..., 3) zyx positions in mm, relative to the patch centre, to indices of the case."""


class CaseTensors(NamedTuple):
    """The arrays of a `Case` as tensors: of one case, or stacked for several patches."""

    image: Tensor
    tissue: Tensor
    allowed: Tensor
    hu: Tensor
    vertebrae: Tensor

    @classmethod
    def from_case(cls, case: Case, device: str = "cpu") -> "CaseTensors":
        return cls(*(torch.from_numpy(getattr(case, name)).to(device) for name in cls._fields))


def make_knots(shape: Shape, spacing_mm: int) -> Array:
    """Return a regular lattice over a patch of `shape`, as (z, y, x, 3) positions relative to its centre."""
    axes = [np.linspace(1 - size, size - 1, size // spacing_mm + 2) / 2 for size in shape]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def interpolate_knots(knots: Tensor, shape: Shape) -> Tensor:
    """Interpolate each patch's values at the `make_knots` lattice to (patches, 3, z, y, x) values per voxel."""
    return functional.interpolate(
        knots.movedim(-1, 1).float().contiguous(), shape, mode="trilinear", align_corners=True
    )


def invert_warp(warp: Warp, indices: Array, lattice: Array) -> Array:
    """Return the (n, 3) positions that `warp` maps to `indices`, or NaN where Newton's method does not converge.

    Each iteration starts from the best of the (..., 3) positions in `lattice`.
    """
    starts = lattice.reshape(-1, 3)
    points = starts[cdist(indices, warp(starts)).argmin(axis=1)]
    for _ in range(4):
        values = warp(points[:, None] + np.eye(4, 3, -1))
        jacobian = (values[:, 1:] - values[:, :1]).transpose(0, 2, 1) + 1e-6 * np.eye(3)
        points = points + np.linalg.solve(jacobian, (indices - values[:, 0])[..., None])[..., 0].clip(-60, 60)
    return np.where(np.linalg.norm(warp(points) - indices, axis=1, keepdims=True) < 1, points, np.nan)


def extract_patches(cases: Sequence[CaseTensors], positions: Tensor) -> CaseTensors:
    """Sample each case at its (3, z, y, x) `positions`. Outside it, edge values repeat and all classes are allowed."""
    sizes = copy_to_device(np.array([case.tissue.shape for case in cases], np.int32), positions)[..., None, None, None]
    rounded = positions.round().int()
    nearest = rounded.clamp(min=0).minimum(sizes - 1)
    flat = ((nearest[:, 0] * sizes[:, 1] + nearest[:, 1]) * sizes[:, 2] + nearest[:, 2]).long()
    images, *label_fields = zip(*cases, strict=True)
    tissue, allowed, hu, vertebrae = (torch.stack([*map(torch.take, tensors, flat)]) for tensors in label_fields)
    outside = (nearest != rounded).any(dim=1)
    allowed, vertebrae = allowed.masked_fill_(outside, int(ALL_CLASSES)), vertebrae.masked_fill_(outside, 0)
    return CaseTensors(sample_images(images, positions), tissue, allowed, hu, vertebrae)


def sample_images(images: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Interpolate each float32 zyx image linearly at its indices in the (patches, 3, z, y, x) `positions`."""
    scales = copy_to_device(np.array([2 / np.subtract(image.shape, 1) for image in images], np.float32), positions)
    grids = (positions * scales[..., None, None, None] - 1).flip(1).movedim(1, -1)
    pairs = zip(images, grids.split(1), strict=True)
    return torch.cat(
        [functional.grid_sample(image[None, None], grid, "bilinear", "border", True) for image, grid in pairs]
    )[:, 0]
