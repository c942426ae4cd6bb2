"""Stitching the stations of a whole-spine exam into one volume, by scanner coordinates, without registration."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.input_checks import check_grid
from SpineSynthLib.imaging.loaded_scan import LoadedScan
from SpineSynthLib.imaging.resampling import reslice_volume
from SpineSynthLib.imaging.volume import Array, Grid, Volume
from SpineSynthLib.warning_codes import WarningCode, make_warning

MAX_STATIONS = 12
MIN_LENGTH_MM = 40
MIN_ADVANCE_FRACTION = 0.2
"""The minimum offset between the corresponding ends of adjacent stations, as a fraction of the shorter length."""
MAX_GAP_MM = 5
MAX_LATERAL_OFFSET_MM = 150
THIN_SLICE_MM = 2
MIN_OVERLAP_MM3 = 20_000
END_REGION_MM = 10
MIN_CORRELATION, WARNING_CORRELATION = 0.3, 0.7


def compute_axial_range_mm(grid: Grid) -> tuple[float, float]:
    """Return the inferior and superior LPS z coordinates of the ends of the grid's craniocaudal centre line."""
    axis, centre_mm = _find_craniocaudal_axis(grid), grid.get_corners_lps().mean(axis=0)[2]
    half_length_mm = abs(grid.ijk_to_lps[2, 2 - axis]) * grid.shape_zyx[axis] / 2
    return float(centre_mm - half_length_mm), float(centre_mm + half_length_mm)


def are_stations(grids: Sequence[Grid]) -> bool:
    """Return whether `grids` form a craniocaudal sequence with no gap over `MAX_GAP_MM` and no repeated station."""
    if not 2 <= len(grids) <= MAX_STATIONS:
        return False
    for lower, upper in pairwise(sorted(grids, key=compute_axial_range_mm)):
        ranges_mm = np.array([compute_axial_range_mm(lower), compute_axial_range_mm(upper)])
        min_length_mm = np.diff(ranges_mm).min()
        lateral_offset_mm = np.linalg.norm((upper.get_corners_lps() - lower.get_corners_lps()).mean(axis=0)[:2])
        advances = (ranges_mm[1] - ranges_mm[0]).min() >= MIN_ADVANCE_FRACTION * min_length_mm
        if (
            min_length_mm < MIN_LENGTH_MM
            or not advances
            or _compute_gap_mm(lower, upper) > MAX_GAP_MM
            or lateral_offset_mm > MAX_LATERAL_OFFSET_MM
        ):
            return False
    return True


def make_stitched_grid(grids: Sequence[Grid]) -> Grid:
    """Return the middle station's grid, extended to cover all `grids`.

    An axis is subdivided to at most `THIN_SLICE_MM` unless the voxel planes of all stations coincide along it.
    """
    middle_grid = sorted(grids, key=compute_axial_range_mm)[len(grids) // 2]
    ijk_to_lps = middle_grid.ijk_to_lps.copy()
    for column, spacing_mm in enumerate(middle_grid.spacing_zyx_mm[::-1]):
        rows = np.array([np.linalg.solve(middle_grid.ijk_to_lps, grid.ijk_to_lps)[column] for grid in grids])
        if np.abs(rows - rows.round()).max() > 1e-3:
            ijk_to_lps[:, column] /= ceil(spacing_mm / THIN_SLICE_MM - 0.01)
    corners = Grid((1, 1, 1), ijk_to_lps).to_index(np.concatenate([grid.get_corners_lps() for grid in grids]))
    first, last = np.ceil(corners.min(axis=0) + 0.01), np.floor(corners.max(axis=0) - 0.01)
    ijk_to_lps[:3, 3] = Grid((1, 1, 1), ijk_to_lps).to_lps(first)
    check_grid(grid := Grid(tuple((last - first + 1).astype(int).tolist()), ijk_to_lps))
    return grid


def stitch_stations(stations: Sequence[Volume], grid: Grid) -> LoadedScan:
    """Match the gains of `stations` and blend them on `grid`. Voxels that no station covers are NaN.

    Raises `InputError` if the correlation in an overlap is below `MIN_CORRELATION`.
    """
    stations = sorted(stations, key=lambda station: compute_axial_range_mm(station.grid))
    gains, correlations = [1.0], []
    for lower, upper in pairwise(stations):
        ratio, correlation = _compare_overlap(lower, upper)
        gains.append(gains[-1] * ratio)
        correlations.append(correlation)
    if min(correlations) < MIN_CORRELATION:
        raise InputError(
            f"The stations do not show the same anatomy where they overlap (correlation {min(correlations):.2f}, "
            f"minimum {MIN_CORRELATION}); run each station separately."
        )

    gaps_mm = [0, *(max(_compute_gap_mm(lower.grid, upper.grid), 0) for lower, upper in pairwise(stations)), 0]
    weighted_sum, weight_sum = np.zeros(grid.shape_zyx, np.float32), np.zeros(grid.shape_zyx, np.float32)
    for station, gain, (below_mm, above_mm) in zip(stations, gains, pairwise(gaps_mm), strict=True):
        station = _extend_station(station.with_array(station.array * np.float32(gain)), below_mm, above_mm)
        box = grid.get_covering_box(station.grid.get_corners_lps())
        station_grid = grid.crop(box)
        for slab in station_grid.split_into_slabs():
            values, weight = _resample_station(station, station_grid.crop(slab))
            weighted_sum[box][slab] += values * weight
            weight_sum[box][slab] += weight
    with np.errstate(invalid="ignore"):
        weighted_sum /= weight_sum

    warnings = []
    if min(correlations) < WARNING_CORRELATION:
        warnings.append(make_warning(WarningCode.STATION_MISMATCH))
    if max(gaps_mm) > 1:
        warnings.append(make_warning(WarningCode.STATION_GAP, gap_mm=max(gaps_mm)))
    return LoadedScan(Volume(weighted_sum, grid.ijk_to_lps), warnings=tuple(warnings))


def _find_craniocaudal_axis(grid: Grid) -> int:
    """Return the array axis that is closest to the craniocaudal direction."""
    return int(np.argmax(np.abs(grid.ijk_to_lps[2, 2::-1]) / grid.spacing_zyx_mm))


def _compute_gap_mm(lower: Grid, upper: Grid) -> float:
    """Return the craniocaudal distance between two grids; it is negative if they overlap."""
    return compute_axial_range_mm(upper)[0] - compute_axial_range_mm(lower)[1]


def _extend_station(station: Volume, below_mm: float, above_mm: float) -> Volume:
    """Extend `station` by `below_mm` inferiorly and `above_mm` superiorly, by repeating its end slices."""
    axis, pad_widths = _find_craniocaudal_axis(station.grid), np.zeros((3, 2), int)
    step_mm = station.ijk_to_lps[2, 2 - axis]
    extensions_mm = [below_mm, above_mm] if step_mm > 0 else [above_mm, below_mm]
    pad_widths[axis] = np.ceil(np.array(extensions_mm) / abs(step_mm) - 0.01)
    matrix = station.ijk_to_lps.copy()
    matrix[:3, 3] = station.grid.to_lps(-pad_widths[:, 0])
    return Volume(np.pad(station.array.astype(np.float32, copy=False), pad_widths, "edge"), matrix)


def _resample_station(station: Volume, grid: Grid) -> tuple[Array, Array]:
    """Return the values of `station` on `grid`, and blending weights: the distance in mm to its nearer end.

    Both are 0 outside the station.
    """
    values, axis = reslice_volume(station, grid, outside=np.nan), _find_craniocaudal_axis(station.grid)
    index_coefficients = np.linalg.solve(station.ijk_to_lps, grid.ijk_to_lps)[2 - axis].astype(np.float32)
    z, y, x = (np.arange(size, dtype=np.float32) for size in grid.shape_zyx)
    x_step, y_step, z_step, offset = index_coefficients
    index = (offset + z_step * z)[:, None, None] + (y_step * y)[:, None] + x_step * x
    weight = np.minimum(index + 1, station.array.shape[axis] - index) * np.float32(station.grid.spacing_zyx_mm[axis])
    is_missing = ~np.isfinite(values)
    values[is_missing] = weight[is_missing] = 0
    return values, weight


def _compare_overlap(lower: Volume, upper: Volume) -> tuple[float, float]:
    """Return the gain that matches `upper` to `lower`, and their correlation in the overlap (1 if there is none).

    The centre of the overlap has the largest weight, because coil sensitivity falls towards a station's ends.
    """
    overlap_grid = lower.grid.crop(lower.grid.get_covering_box(upper.grid.get_corners_lps()))
    if min(overlap_grid.shape_zyx) > 0:
        lower_values, lower_weight = _resample_station(lower, overlap_grid)
        upper_values, upper_weight = _resample_station(upper, overlap_grid)
        in_overlap = (weight := lower_weight * upper_weight) > 0
        if in_overlap.sum() * overlap_grid.voxel_mm3 >= MIN_OVERLAP_MM3:
            pairs, weight = np.stack([lower_values[in_overlap], upper_values[in_overlap]]), weight[in_overlap]
            means, covariance = np.average(pairs, axis=1, weights=weight), np.cov(pairs, aweights=weight)
            norm = np.sqrt(covariance[0, 0] * covariance[1, 1])
            return _compute_gain(*means), float(covariance[0, 1] / norm) if norm else 0.0
    gain = _compute_gain(_measure_end_intensity(lower, superior=True), _measure_end_intensity(upper, superior=False))
    return gain, 1.0


def _measure_end_intensity(station: Volume, *, superior: bool) -> float:
    """Return the 90th percentile of the `END_REGION_MM` at the superior or the inferior end of `station`."""
    axis = _find_craniocaudal_axis(station.grid)
    step_mm = station.ijk_to_lps[2, 2 - axis]
    slices, slice_count = np.moveaxis(station.array, axis, 0), ceil(END_REGION_MM / abs(step_mm))
    return float(np.nanpercentile(slices[-slice_count:] if superior == (step_mm > 0) else slices[:slice_count], 90))


def _compute_gain(lower_intensity: float, upper_intensity: float) -> float:
    if not (lower_intensity > 0 and upper_intensity > 0):
        raise InputError("A station has no signal where it adjoins the next; run each station separately.")
    return float(lower_intensity / upper_intensity)
