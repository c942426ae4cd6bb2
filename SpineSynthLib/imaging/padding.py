"""Detection of the zero padding that scanners and resampling add, into which the network would extend a spine."""

import numpy as np

from SpineSynthLib.imaging.components import label_components
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.resampling import compute_scanned_mask
from SpineSynthLib.imaging.spill_file import collect_slabs
from SpineSynthLib.imaging.volume import Array, Box, Volume

BLOCK_VOXELS = 4
SLAB_VOXELS = 2**23


def find_padding(mr: Volume) -> Volume:
    """Return a boolean mask of the padding in the normalised `mr`.

    Padding is every zero voxel in, or adjacent to, an all-zero block of `BLOCK_VOXELS` per side that such blocks
    connect to the image border.
    """
    boxes = mr.grid.split_into_slabs(SLAB_VOXELS, BLOCK_VOXELS)
    blocks = np.concatenate([_find_zero_blocks(mr.crop(box).array) for box in boxes])
    components, _ = label_components(np.pad(blocks, 1, constant_values=True))
    near_padding = dilate_mask((components == 1)[1:-1, 1:-1, 1:-1], 1)

    def find_slab_padding(box: Box) -> Array:
        is_zero = mr.crop(box).array == 0
        is_near = near_padding[box[0].start // BLOCK_VOXELS : box[0].stop // BLOCK_VOXELS]
        for axis, size in enumerate(is_zero.shape):
            is_near = is_near.repeat(BLOCK_VOXELS, axis)[(slice(None),) * axis + (slice(size),)]
        return is_zero & is_near

    return collect_slabs(map(find_slab_padding, boxes), mr.grid)


def find_scanned_voxels(scan: Volume, padding: Volume) -> Volume:
    """Return a boolean mask, on the grid of `padding`, of the voxels that `scan` covers and that are not padding."""
    slabs = map(padding.crop, padding.grid.split_into_slabs(SLAB_VOXELS))
    return collect_slabs((compute_scanned_mask(scan, slab.grid) & ~slab.array for slab in slabs), padding.grid)


def _find_zero_blocks(values: Array) -> Array:
    blocks = np.pad(values == 0, [(0, -size % BLOCK_VOXELS) for size in values.shape], "edge")
    for axis in range(3):
        blocks = np.logical_and.reduce(
            [blocks[(slice(None),) * axis + (slice(offset, None, BLOCK_VOXELS),)] for offset in range(BLOCK_VOXELS)]
        )
    return blocks
