"""Separable filters on zyx volumes. Each is several times as fast as torch's general 3D operation."""

import torch
from torch import Tensor

from SpineSynthLib.imaging.volume import WHOLE_BOX, Box


def remove_checkerboard(volume: Tensor) -> Tensor:
    """Return `volume` filtered by [1, 2, 1] / 4 on each axis longer than 2, with its faces mirrored.

    The filter cancels any pattern with a period of 2 voxels and has zero phase.
    """
    result, buffer = volume.new_empty(volume.shape), volume.new_empty(volume.shape)
    for axis, (size, output) in enumerate(zip(volume.shape, (result, buffer, result), strict=True)):
        if size > 2:
            before, middle, after = (volume.narrow(axis, start, size - 2) for start in range(3))
            torch.lerp(before, after, 0.5, out=output.narrow(axis, 1, size - 2)).lerp_(middle, 0.5)
            for end, neighbour in ((0, 1), (-1, -2)):
                output.select(axis, end).copy_(volume.select(axis, end).lerp(volume.select(axis, neighbour), 0.5))
        else:
            output.copy_(volume)
        volume = output
    return result


def upsample_linearly(volume: Tensor, box: Box = WHOLE_BOX) -> Tensor:
    """Return `box` of `volume` at half its spacing, with the same extent. The result is contiguous."""
    for axis in (2, 1, 0):
        size = volume.shape[axis]
        output = volume.new_empty(*volume.shape[:axis], 2 * size, *volume.shape[axis + 1 :])
        source, target = volume.movedim(axis, 0), output.movedim(axis, 0)
        target[0], target[-1] = source[0], source[-1]
        torch.lerp(source[:-1], source[1:], 0.25, out=target[1:-1:2])
        torch.lerp(source[:-1], source[1:], 0.75, out=target[2::2])
        volume = target[box[axis]].movedim(0, axis)
    return volume


def downsample_by_mean(volume: Tensor) -> Tensor:
    """Return the means of 2x2x2 voxels. On an axis of odd length, the last voxel is repeated."""
    for axis, size in enumerate(volume.shape):
        even, odd = (volume[(slice(None),) * axis + (slice(start, None, 2),)] for start in (0, 1))
        volume = even.clone()
        volume.narrow(axis, 0, size // 2).lerp_(odd, 0.5)
    return volume
