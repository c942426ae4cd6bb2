"""Intensity normalisation of MR scans."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import find_blur_source_box, make_working_grid, resample_with_blur
from SpineSynthLib.imaging.spill_file import collect_slabs
from SpineSynthLib.imaging.volume import Array, Grid, Volume
from SpineSynthLib.threads import THREAD_COUNT

PART_VOXELS = 2**23


@dataclass(frozen=True)
class Normalisation:
    """The input scaling of a model: two percentiles map to 0 and 1, and values are clipped to 0..`ceiling`.

    The field names are stored in model files.
    """

    spacing_mm: float = 1.0
    low_percentile: float = 1.0
    high_percentile: float = 99.0
    ceiling: float = 1.5


def normalise_scan(scan: Volume, settings: Normalisation, grid: Grid | None = None) -> Volume:
    """Return `scan` scaled by `settings`, as float32 on the isotropic `grid`, by default the working grid.

    Non-finite voxels become 0. Raises `InputError` if the two percentiles are equal.
    """
    low, high = _compute_percentiles(
        _crop_constant_faces(scan.array), [settings.low_percentile, settings.high_percentile]
    )
    if high <= low:
        raise InputError("The image is blank: nearly all of its voxels have the same value.")
    grid = grid or make_working_grid(scan.grid, settings.spacing_mm)
    # A float32 copy of a whole fine scan would be the largest array of a run, so a large one is converted in parts.
    voxel_count = max(scan.array[find_blur_source_box(scan.grid, grid)].size, prod(grid.shape_zyx) // 2)
    slice_count = ceil(grid.shape_zyx[0] / ceil(voxel_count / PART_VOXELS))

    def normalise_part(start: int) -> Array:
        target = grid.crop(np.s_[start : start + slice_count, :, :])
        source = _scale_intensities(scan.crop(find_blur_source_box(scan.grid, target)), low, high, settings.ceiling)
        return resample_with_blur(source, target).array

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return collect_slabs(executor.map(normalise_part, range(0, grid.shape_zyx[0], slice_count)), grid)


def _scale_intensities(scan: Volume, low: float, high: float, ceiling: float) -> Volume:
    """Return `scan` as float32 with `low` mapped to 0 and `high` to 1, clipped to 0..`ceiling`."""
    scaled = np.empty(scan.array.shape, np.float32)
    for box in scan.grid.split_into_slabs():
        slab = scaled[box]
        slab[:] = scan.array[box] - (np.float64(low) if scan.array.itemsize > 2 else np.float32(low))
        slab /= np.float32(high - low)
        slab[~np.isfinite(slab)] = 0
        slab.clip(0, ceiling, out=slab)
    return scan.with_array(scaled)


def _crop_constant_faces(values: Array) -> Array:
    """Return a view of `values` without its constant outer faces. Some programs export a white border."""
    box = []
    for axis, size in enumerate(values.shape):
        is_first_constant, is_last_constant = (
            (face == face.flat[0]).all() for face in (values.take(index, axis) for index in (0, -1))
        )
        box.append(slice(int(is_first_constant), size - int(is_last_constant)))
    return values[tuple(box)]


def _compute_percentiles(values: Array, percentiles: list[float]) -> list[float]:
    """Return the `percentiles` of the finite `values`, or zeros if there are none."""
    finite_values = values[np.isfinite(values)] if values.dtype.kind == "f" else values.flatten()
    if not finite_values.size:
        return [0.0] * len(percentiles)
    return np.percentile(finite_values, percentiles, method="nearest", overwrite_input=True).astype(float).tolist()
