"""The box of the working grid that a fine pass of the generator covers."""

import numpy as np
from numpy.typing import ArrayLike

from SpineSynthLib.imaging.components import label_components
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array, Box, Grid
from SpineSynthLib.synthesis.anatomy_classes import MIN_COLUMN_MM3
from SpineSynthLib.synthesis.network import SIZE_MULTIPLE_ZYX
from SpineSynthLib.synthesis.outputs import SynthesisOutput

MIN_COMPONENT_FRACTION = 0.05
"""A component of the predicted spine that is smaller than this fraction of the largest does not extend the box."""
BOX_MARGIN_VOXELS, BOX_ALIGNMENT_VOXELS = 10, 8
COARSE_MARGINS_ZYX = (48, BOX_MARGIN_VOXELS, BOX_MARGIN_VOXELS)
"""The coarse pass often misses the last vertebra, where the signal fades at the end of the scan."""
CONTEXT_VOXELS = 32
"""The bone network reads at most this far beyond a label."""
MIN_CUT_VOXELS = 20
"""The spine continues past a face of the box if it has this many voxels on that face."""
PROCESS_LENGTH_VOXELS = 32
"""Bone further from the column than this does not move a face: there, the generator can take a rib for a vertebra."""


def find_spine_points(output: SynthesisOutput, stride: int) -> Array | None:
    """Return the (n, 3) LPS positions of the spine's voxels at `stride`, or None below MIN_COLUMN_MM3."""
    assert output.anatomy
    subsample = np.s_[::stride, ::stride, ::stride]
    is_spine = np.maximum(output.anatomy.vertebra[subsample], output.anatomy.column[subsample]) > 0.5
    indices = np.argwhere(is_spine)
    if len(indices) * stride**3 * output.ct.grid.voxel_mm3 < MIN_COLUMN_MM3:
        return None
    components = label_components(is_spine)[0][is_spine]
    sizes = np.bincount(components)
    return output.ct.grid.to_lps(stride * indices[sizes[components] >= MIN_COMPONENT_FRACTION * sizes.max()])


def compute_spine_box(grid: Grid, spine_lps: Array | None, margins_zyx: ArrayLike = BOX_MARGIN_VOXELS) -> Box:
    """Return the box of `grid` around `spine_lps`, or all of `grid` for None.

    It starts at a multiple of BOX_ALIGNMENT_VOXELS, so that a small change of the points does not shift the generator's
    cells. Its size is rounded up to what the generator would pad it to.
    """
    if spine_lps is None:
        return tuple(slice(0, size) for size in grid.shape_zyx)
    first, last = grid.to_index(np.stack([spine_lps.min(axis=0), spine_lps.max(axis=0)]))
    starts = ((first - margins_zyx) // BOX_ALIGNMENT_VOXELS * BOX_ALIGNMENT_VOXELS).clip(0)
    stops = starts + np.ceil((last + margins_zyx - starts) / SIZE_MULTIPLE_ZYX) * SIZE_MULTIPLE_ZYX
    return tuple(map(slice, starts.astype(int).tolist(), stops.astype(int).clip(max=grid.shape_zyx).tolist()))


def extend_cut_faces(box: Box, output: SynthesisOutput, shape: tuple[int, ...]) -> Box:
    """Return `box` with each face that cuts the spine of `output` moved to the end of `shape`."""
    assert output.anatomy
    extended = []
    for axis, (span, size) in enumerate(zip(box, shape, strict=True)):
        vertebra, column = (np.moveaxis(values, axis, 0) for values in (output.anatomy.vertebra, output.anatomy.column))
        is_start_cut, is_stop_cut = (_is_first_face_cut(vertebra[::step], column[::step]) for step in (1, -1))
        extended.append(slice(0 if is_start_cut else span.start, size if is_stop_cut else span.stop))
    return tuple(extended)


def _is_first_face_cut(vertebra: Array, column: Array) -> bool:
    """Return whether the plane 0 of the two probabilities cuts the column, or a process near it."""
    is_near = dilate_mask(column[:PROCESS_LENGTH_VOXELS].max(axis=0) > 0.5, PROCESS_LENGTH_VOXELS // 2)
    return bool(np.count_nonzero((np.maximum(vertebra[0], column[0]) > 0.5) & is_near) >= MIN_CUT_VOXELS)
