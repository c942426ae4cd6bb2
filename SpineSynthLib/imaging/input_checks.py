"""Validation of a scan's size, geometry and modality."""

from math import prod

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Array, Grid, Volume

MAX_FILES = 20_000
MIN_SLICES = 4
MIN_EXTENT_MM = 8
MAX_EXTENT_MM = 2000
MAX_VOXELS = 500_000_000
MAX_LITRES = 200
MAX_LABEL_VALUES = 32
MAX_ATLAS_VALUES = 256
MIN_EQUAL_NEIGHBOUR_FRACTION = 0.85
CT_OFFSET_HU = 1024


def check_voxel_count(voxel_count: int) -> None:
    """Raise `InputError` if `voxel_count` exceeds `MAX_VOXELS`."""
    if voxel_count > MAX_VOXELS:
        raise InputError(
            f"The image has {voxel_count / 10**6:,.0f} million voxels; the limit is {MAX_VOXELS // 10**6} million."
        )


def check_grid(grid: Grid) -> None:
    """Raise `InputError` if the size or geometry of `grid` is out of range. Call this before allocating voxels."""
    size = " x ".join(map(str, grid.shape_zyx[::-1]))
    if min(grid.shape_zyx) < MIN_SLICES:
        raise InputError(
            f"The image has {size} voxels, but at least {MIN_SLICES} slices are needed. "
            "For DICOM, specify the directory."
        )
    check_voxel_count(prod(grid.shape_zyx))
    if not np.isfinite(grid.ijk_to_lps).all() or grid.voxel_mm3 == 0:
        raise InputError("The image's spacing or orientation is not valid.")
    extent_mm = np.ptp(grid.get_corners_lps(), axis=0)
    if extent_mm.min() < MIN_EXTENT_MM or extent_mm.max() > MAX_EXTENT_MM or extent_mm.prod() > MAX_LITRES * 1e6:
        raise InputError(
            f"The image covers {' x '.join(f'{side:.4g}' for side in extent_mm)} mm; the limits are {MIN_EXTENT_MM} to "
            f"{MAX_EXTENT_MM} mm a side and {MAX_LITRES} litres. Check its spacing, or crop it to the spine."
        )


def check_is_mr(scan: Volume) -> None:
    """Raise `InputError` if `scan` is blank, a label map, or a CT in HU with or without `CT_OFFSET_HU` added."""
    step = max(1, round((scan.array.size / 500_000) ** (1 / 3)))
    values = scan.array[::step, ::step, ::step]
    values = values[np.isfinite(values)]
    distinct_count = len(np.unique(values))
    if distinct_count <= 1:
        raise InputError("The image is blank: its voxels all have the same value.")
    if distinct_count <= MAX_LABEL_VALUES or (
        distinct_count <= MAX_ATLAS_VALUES and _is_piecewise_constant(scan.array, step)
    ):
        raise InputError(f"The image has only {distinct_count} different values: it is a label map, not an MR scan.")
    unshifted = values.astype(float) - CT_OFFSET_HU
    if _has_water_peak(values) or (_has_water_peak(unshifted) and _is_tissue_with_bone(unshifted)):
        raise InputError("The image's values are Hounsfield units: it is a CT, not an MR scan.")


def _has_water_peak(hu: Array) -> bool:
    """Return whether the histogram of `hu` extends below -500 and has a narrow peak near 0."""
    below_fraction, tissue_fraction, above_fraction = (
        np.mean((minimum_hu <= hu) & (hu < minimum_hu + 200)) for minimum_hu in (-450, -110, 150)
    )
    return bool(hu.min() < -500 and tissue_fraction > max(0.1, 4 * below_fraction, 2 * above_fraction))


def _is_tissue_with_bone(hu: Array) -> bool:
    """Return whether the body's values are those of a CT: mostly near water, few below fat, and some bone.

    The water peak alone is not sufficient, because some gain puts the peak of any MR at `CT_OFFSET_HU`.
    """
    body_hu = hu[hu > -650]
    is_soft_tissue = np.mean(np.abs(body_hu) < 150) > 0.6 and np.mean(body_hu < -200) < 0.16
    return bool(is_soft_tissue and np.mean(body_hu > 350) < 0.14 and np.mean(body_hu > 600) > 0.001)


def _is_piecewise_constant(array: Array, step: int) -> bool:
    """Return whether nearly all foreground voxels, sampled every `step`, equal their neighbour on at least two axes."""
    samples = array[:-1:step, :-1:step, :-1:step]
    is_foreground = samples > np.nanmin(samples)
    neighbour_boxes = (
        np.s_[1::step, :-1:step, :-1:step],
        np.s_[:-1:step, 1::step, :-1:step],
        np.s_[:-1:step, :-1:step, 1::step],
    )
    equal_counts = [(array[box] == samples)[is_foreground].sum() for box in neighbour_boxes]
    return bool(np.median(equal_counts) > MIN_EQUAL_NEIGHBOUR_FRACTION * is_foreground.sum())
