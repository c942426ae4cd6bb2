"""Inputs of the bone network, computed from label maps and the normalised MR on the 1 mm working grid.

Every filter has finite support, so a voxel's features depend only on the `MARGIN_VOXELS` around it.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from SpineSynthLib.imaging.volume import Array

CELL_VOXELS = 4
CONTEXT_RADIUS_CELLS = 4
MARGIN_VOXELS = CELL_VOXELS * (CONTEXT_RADIUS_CELLS + 1)
CONTEXT_CHANNELS = 10
VOXEL_FEATURES = 10
INTERIOR = (slice(MARGIN_VOXELS, -MARGIN_VOXELS),) * 3
BAND_THRESHOLD = 0.03
"""The value of the widest blur of the mask about 3 mm outside a flat surface."""
OCCUPANCY_RAMP = (0.24, 0.68)
"""The values of the blurred mask between which a voxel changes from background to bone."""
MR_OFFSET = 0.05
CELL_CORNERS = np.array(list(product((0, 1), repeat=3)))


@dataclass(frozen=True)
class BoneFeatures:
    """Features of the n voxels of a block that are in bone or in the band around it.

    context: (CONTEXT_CHANNELS, z, y, x) at cells of 4 mm. flat_indices: (n,) into the whole block.
    indices_zyx: (n, 3), relative to the block's `INTERIOR`.
    voxels: (n, VOXEL_FEATURES). occupancy: (n,) the anti-aliased mask, 0-1.
    proximity: (z, y, x) over the whole block: the mask blurred with a standard deviation of 1.7 mm, 0-1.
    """

    context: Array
    flat_indices: Array
    indices_zyx: Array
    voxels: Array
    occupancy: Array
    proximity: Array


def compute_features(labels: Array, body_mask: Array, mr: Array) -> BoneFeatures:
    """Compute the features of a block whose shape is a multiple of `CELL_VOXELS` and includes the margin."""
    mask, body_mask = _separate_instances(labels).view(np.uint8), body_mask.view(np.uint8)
    medium = sum_binomial(sum_binomial(mask).astype(np.uint16))
    wide = sum_binomial(medium >> 3, dilation=2) * np.float32(1 / 2**15)  # the shift prevents uint16 overflow
    band = np.zeros(mask.shape, bool)
    band[INTERIOR] = (wide[INTERIOR] > BAND_THRESHOLD) | (labels[INTERIOR] > 0)
    flat = np.flatnonzero(band)
    strides = (mask.shape[1] * mask.shape[2], mask.shape[2], 1)

    voxels = np.empty((VOXEL_FEATURES, len(flat)), np.float32)
    voxels[0], voxels[1] = medium.take(flat) / np.float32(4096), wide.take(flat)
    occupancy = smooth_step(voxels[0], *OCCUPANCY_RAMP)
    voxels[:2] = 4 * voxels[:2] - 2
    voxels[2] = 4 * (voxels[0] - voxels[1])  # a difference of Gaussians, which peaks at the depth of the cortex
    voxels[3] = sum_binomial(body_mask).take(flat) / np.float32(32)
    signal = 2 * mr.take(flat)
    for axis, stride in enumerate(strides):
        after, before = flat + stride, flat - stride
        voxels[4 + axis] = 4 * (wide.take(after) - wide.take(before))
        signal += mr.take(after) + mr.take(before)
    voxels[7], voxels[8] = np.abs(voxels[4]), np.sqrt(np.square(voxels[4:7]).sum(axis=0))
    voxels[9] = _compress_signal(signal / 8)
    indices_zyx = np.transpose(np.subtract(np.unravel_index(flat, mask.shape), MARGIN_VOXELS, dtype=np.int32))
    context = _compute_context((labels > 0).view(np.uint8), body_mask, mr)
    return BoneFeatures(context, flat, indices_zyx, voxels.T, occupancy, wide)


def sum_binomial(array: Array, dilation: int = 1) -> Array:
    """Filter with [1, 2, 1] along each axis, without dividing by 64. The outer `dilation` voxels are invalid.

    On small integer types this is many times faster than `scipy.ndimage`, which filters in float64.
    """
    flat = array.ravel()
    for stride in (dilation * array.shape[1] * array.shape[2], dilation * array.shape[2], dilation):
        total = flat + flat
        total[stride:] += flat[:-stride]
        total[:-stride] += flat[stride:]
        flat = total
    return flat.reshape(array.shape)


def smooth_step(values: Array, low: float, high: float) -> Array:
    """Return 0 below `low`, 1 above `high` and a cubic ramp between them."""
    ramp = ((values - low) / (high - low)).clip(0, 1)
    return ramp * ramp * (3 - 2 * ramp)


def _separate_instances(labels: Array) -> Array:
    """Return the bone mask with a gap of one voxel where two labels touch, as they do at a facet joint."""
    flat = labels.ravel()
    mask = flat > 0
    for stride in (labels.shape[1] * labels.shape[2], labels.shape[2], 1):
        mask[stride:] &= flat[stride:] >= flat[:-stride]
        mask[:-stride] &= flat[:-stride] >= flat[stride:]
    return mask.reshape(labels.shape)


def _compress_signal(signal: Array) -> Array:
    """Take the logarithm, so that the gain of the MR becomes an offset that a linear layer can subtract."""
    return np.log(signal.clip(0) + np.float32(MR_OFFSET)) + 1


def _compute_context(mask: Array, body_mask: Array, mr: Array) -> Array:
    """Return, per cell, the bone fraction of each of its octants, the body fraction and the mean MR signal in bone."""
    octant_indices = [np.s_[z::2, y::2, x::2] for z, y, x in CELL_CORNERS]
    bone, body, signal = _sum_octants(mask) / np.float32(8), _sum_octants(_sum_octants(body_mask)), mr[::2, ::2, ::2]
    weights = bone + np.float32(0.01)
    signal = _sum_octants(signal * weights) / _sum_octants(weights)
    return np.stack([*(bone[index] for index in octant_indices), body / np.float32(32), _compress_signal(signal)])


def _sum_octants(array: Array) -> Array:
    """Return the sums over blocks of 2 x 2 x 2 elements."""
    array = array[::2] + array[1::2]
    array = array[:, ::2] + array[:, 1::2]
    return array[..., ::2] + array[..., 1::2]
