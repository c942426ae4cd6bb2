"""Otsu's threshold and median smoothing, computed as 3D Slicer's Segment Editor does."""

import math

import numpy as np

from SpineSynthLib.imaging.mask_operations import sum_neighbourhoods
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

BONE_WINDOW_HU = (0, 200)
OTSU_BINS = 64
HISTOGRAM_MARGIN_BINS = 0.01
"""ITK extends the histogram by this much, so that the last bin includes the maximum."""


def apply_bone_window(ct: Volume) -> Volume:
    """Clip `ct` to `BONE_WINDOW_HU`, so that Otsu's method separates bone from soft tissue, not the body from air."""
    return ct.with_array(ct.array.clip(*BONE_WINDOW_HU))


def compute_otsu_threshold(values: Array) -> float:
    """Return the Otsu threshold of the 3D array `values`, from a histogram of `OTSU_BINS` bins.

    The result is that of ITK's `OtsuThresholdImageFilter`, which takes several times as long.
    """
    low, high = float(values.min()), float(values.max())
    if low == high:
        return high
    bin_width = (high - low) * (1 + HISTOGRAM_MARGIN_BINS / OTSU_BINS) / OTSU_BINS
    counts = sum(
        np.bincount(((plane[plane > low] - low) / bin_width).astype(np.intp), minlength=OTSU_BINS) for plane in values
    ) + np.zeros(OTSU_BINS)
    counts[0] += values.size - counts.sum()
    sizes, moments = counts.cumsum(), (counts * np.arange(OTSU_BINS)).cumsum()
    variances = (moments[-1] * sizes - moments * sizes[-1])[:-1] ** 2 / (sizes * (sizes[-1] - sizes))[:-1]
    return low + (int(variances.argmax()) + 1) * bin_width


def threshold_bone(ct: Volume, scanned: Array | None = None) -> Volume:
    """Return the mask of the voxels of `ct` (HU) at or above the Otsu threshold of the bone window.

    Voxels outside the mask `scanned` count as air.
    """
    windowed = apply_bone_window(ct).array
    if scanned is not None:
        windowed[~scanned] = BONE_WINDOW_HU[0]
    return ct.with_array((windowed >= compute_otsu_threshold(windowed)) & (windowed > BONE_WINDOW_HU[0]))


def compute_median_kernel(size_mm: float, spacing_mm: Array) -> list[int]:
    """Return an odd kernel size in voxels for each of `spacing_mm`; 1 where the spacing is too coarse for `size_mm`."""
    return [max(2 * round((size_mm / spacing + 1) / 2) - 1, 1) for spacing in spacing_mm.tolist()]


def apply_median_filter(mask: Volume, size_mm: float) -> Volume:
    """Return the median of the binary `mask` with a kernel of `size_mm`.

    As in vtkImageMedian3D, the kernel is cropped at the image border and ties give 0. The median of a mask is a
    majority vote, which separable box sums compute faster than a general median filter. No border mode of SciPy's
    `median_filter` crops the kernel.
    """
    filtered = np.zeros_like(mask.array)
    if mask.array.any():
        kernel = compute_median_kernel(size_mm, mask.grid.spacing_zyx_mm)
        box = compute_bounding_box(mask.array, max(kernel))
        votes = mask.array[box].astype(np.min_scalar_type(-math.prod(kernel) - 1)) * 2 - 1
        filtered[box] = sum_neighbourhoods(votes, tuple(size // 2 for size in kernel)) > 0
    return mask.with_array(filtered)
