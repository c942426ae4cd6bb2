"""Grouping of DICOM slices into stacks. One series may contain several: echoes, Dixon images or stations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.dicom.frames import DicomFrame, StackKey, get_tag_values
from SpineSynthLib.imaging.input_checks import MIN_SLICES, check_grid
from SpineSynthLib.imaging.volume import Array, Grid

PARALLEL_TOLERANCE = 0.01
SAME_POSITION_TOLERANCE_MM = 0.01
STATION_SHIFT_MM = 15
"""The in-plane offset that separates stations. It exceeds the offset between the slices of a tilted stack."""
POSITION_TOLERANCE = 0.1
"""The maximum deviation of a slice from uniform spacing, as a fraction of the slice spacing."""
MAX_DISC_SLAB_MM = 35
MIN_SLAB_GAP_MM = 8
"""Exceeds the slice spacing, so that the interleaved slices of overlapping stations do not count as slabs."""
SLAB_GAP_RATIO = 2.5
"""The slice step, relative to the smallest, that separates parallel slabs. One missing slice gives a ratio of 2."""


@dataclass(frozen=True)
class SliceStack:
    """Parallel slices, sorted along their normal. `name` is the series number: "5", or "5.2" if it has several."""

    name: str
    frames: Sequence[DicomFrame]
    grid: Grid

    @property
    def stack_key(self) -> StackKey:
        return self.frames[0].stack_key


def group_by[Item](items: Sequence[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def find_stacks(frames: Sequence[DicomFrame]) -> list[SliceStack]:
    """Return all stacks with at least `MIN_SLICES` positions.

    Stacks with a missing slice are included, so that `check_stack` rejects them and no other series is silently used
    instead.
    """
    groups = [
        _sort_along_normal(group)
        for same_key in group_by(frames, lambda frame: frame.stack_key)
        for parallel in _group_by_orientation(same_key)
        for row_aligned in _split_at_shifts(parallel, 0)
        for aligned in _split_at_shifts(row_aligned, 1)
        for group in _split_repeats(aligned)
        if (np.diff(np.sort(_compute_normal_offsets(group))) > SAME_POSITION_TOLERANCE_MM).sum() + 1 >= MIN_SLICES
    ]
    groups.sort(key=_get_sort_key)
    stacks = []
    for series in group_by(groups, lambda group: group[0].stack_key.number):
        for stack_number, group in enumerate(series, start=1):
            series_number = group[0].stack_key.number
            name = f"{series_number}.{stack_number}" if len(series) > 1 else str(series_number)
            stacks.append(SliceStack(name, group, _make_grid(group)))
    return stacks


def find_disc_slab_frames(frames: Sequence[DicomFrame]) -> set[DicomFrame]:
    """Return the frames of the series that consist of several thin axial slabs, each through one disc."""
    slab_frames: set[DicomFrame] = set()
    for series in group_by(frames, lambda frame: frame.stack_key):
        if any(np.abs(np.cross(*frame.axes))[2] < 0.5 for frame in series):  # L5-S1 may be tilted by 60 degrees.
            continue
        thicknesses_mm = []
        for parallel in _group_by_orientation(series):
            offsets_mm = np.unique(_compute_normal_offsets(parallel).round(1))
            steps_mm = np.diff(offsets_mm)
            gap_indices = np.flatnonzero(steps_mm > max(MIN_SLAB_GAP_MM, SLAB_GAP_RATIO * steps_mm.min(initial=np.inf)))
            thicknesses_mm += [np.ptp(slab) for slab in np.split(offsets_mm, gap_indices + 1)]
        if np.count_nonzero(thicknesses_mm) > 1 and max(thicknesses_mm) <= MAX_DISC_SLAB_MM:
            slab_frames.update(series)
    return slab_frames


def check_stack(stack: SliceStack) -> None:
    """Raise `InputError` if `stack` has duplicate positions, non-uniform spacing or an invalid grid."""
    if np.diff(_compute_normal_offsets(stack.frames)).min() < SAME_POSITION_TOLERANCE_MM:
        raise InputError(
            f"Series {stack.name} has several images at one position, and no tag distinguishes them; "
            "export one image type."
        )
    if not _is_uniformly_spaced(stack.frames):
        raise InputError(f"The slices of series {stack.name} are unevenly spaced: one is missing; export it again.")
    check_grid(stack.grid)


def _get_sort_key(frames: Sequence[DicomFrame]) -> tuple[float, ...]:
    key = frames[0].stack_key
    return key.number, key.echo_ms, key.contrast.rank, -frames[0].position_lps[2], *min(frame.order for frame in frames)


def _get_positions(frames: Sequence[DicomFrame]) -> Array:
    return np.array([frame.position_lps for frame in frames])


def _compute_normal_offsets(frames: Sequence[DicomFrame]) -> Array:
    """Return the position of each frame along the normal of the first, in mm."""
    return _get_positions(frames) @ np.cross(*frames[0].axes)


def _sort_along_normal(frames: Sequence[DicomFrame]) -> list[DicomFrame]:
    return [frames[index] for index in _compute_normal_offsets(frames).argsort()]


def _make_grid(frames: Sequence[DicomFrame]) -> Grid:
    """Return the grid of sorted `frames`. The slice step comes from their positions, which preserves shear."""
    first = frames[0]
    row_mm, column_mm = map(float, get_tag_values(first.header, first.index, "PixelSpacing"))
    step = (frames[-1].position_lps - first.position_lps) / (len(frames) - 1)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([first.axes[0] * column_mm, first.axes[1] * row_mm, step, first.position_lps])
    return Grid((len(frames), *first.stack_key.shape_yx), matrix)


def _is_uniformly_spaced(frames: Sequence[DicomFrame]) -> bool:
    if len(frames) < MIN_SLICES:
        return False
    positions = _get_positions(_sort_along_normal(frames))
    uniform_positions = np.linspace(positions[0], positions[-1], len(frames))
    tolerance_mm = POSITION_TOLERANCE * np.linalg.norm(uniform_positions[1] - uniform_positions[0])
    return bool(np.linalg.norm(positions - uniform_positions, axis=1).max() < tolerance_mm)


def _group_by_orientation(frames: Sequence[DicomFrame]) -> Iterator[list[DicomFrame]]:
    axes, remaining = np.array([frame.axes for frame in frames]), np.arange(len(frames))
    while remaining.size:
        is_parallel = np.abs(axes[remaining] - axes[remaining[0]]).max(axis=(1, 2)) < PARALLEL_TOLERANCE
        yield [frames[index] for index in remaining[is_parallel]]
        remaining = remaining[~is_parallel]


def _split_at_shifts(frames: Sequence[DicomFrame], axis: int) -> list[list[DicomFrame]]:
    """Split `frames` at offsets along the in-plane `axis`, which separate sagittal or coronal stations."""
    offsets_mm = _get_positions(frames) @ frames[0].axes[axis]
    order = offsets_mm.argsort()
    index_groups = np.split(order, np.flatnonzero(np.diff(offsets_mm[order]) > STATION_SHIFT_MM) + 1)
    return [[frames[index] for index in indices] for indices in index_groups]


def _split_repeats(frames: list[DicomFrame]) -> list[list[DicomFrame]]:
    """Split axial stations or repeated acquisitions into uniformly spaced stacks, if a partition achieves that."""
    if _is_uniformly_spaced(frames):
        return [frames]
    return next(
        (partition for partition in _iterate_partitions(frames) if all(map(_is_uniformly_spaced, partition))), [frames]
    )


def _iterate_partitions(frames: list[DicomFrame]) -> Iterator[list[list[DicomFrame]]]:
    """Yield partitions of `frames`: one per repeat tag, then uniformly spaced runs in acquisition order.

    Runs are yielded only if they overlap, because a gap between runs indicates a missing slice.
    """
    for tag_values in zip(*(frame.repeat_tags for frame in frames), strict=True):
        value_by_frame = dict(zip(frames, tag_values, strict=True))
        yield group_by(frames, value_by_frame.get)
    runs: list[list[DicomFrame]] = [[]]
    for frame in sorted(frames, key=lambda frame: frame.order):
        if len(runs[-1]) >= 2:
            previous_step, step = np.diff(_compute_normal_offsets([*runs[-1][-2:], frame]))
            if abs(step - previous_step) > POSITION_TOLERANCE * abs(previous_step):
                runs.append([])
        runs[-1].append(frame)
    ranges = sorted((offsets_mm.min(), offsets_mm.max()) for offsets_mm in map(_compute_normal_offsets, runs))
    if all(upper[0] < lower[1] + SAME_POSITION_TOLERANCE_MM for lower, upper in pairwise(ranges)):
        yield runs
