"""Conversion of sources to cases on the working grid, and the cache of the results."""

import zlib
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path

import numpy as np

from SpineSynthLib.anatomy.levels import CANAL_LABEL, DISC_LABEL, L5
from SpineSynthLib.atomic_write import write_atomically
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.normalisation import Normalisation, normalise_scan
from SpineSynthLib.imaging.resampling import make_working_grid, resample_labels, resample_to_working_grid
from SpineSynthLib.imaging.volume import Array, Grid, Volume, compute_bounding_box
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.ct_cases import make_ct_case
from SpineSynthLib.training.data.mask_cases import convert_organ_labels, make_spine_mask_case, make_trunk_mask_case
from SpineSynthLib.training.data.mr_cases import make_mr_case
from SpineSynthLib.training.data.partial_labels import allow_adjacent_labels
from SpineSynthLib.training.data.sources import Source

MASK_WIDTH_MM = 340
TRUNK_PADDING_MM = ((0, 0), (10, 35), (20, 20))
"""Room for subcutaneous fat around the organs."""
THICK_SLICE_MM = 2.5
SLICE_CENTRE_MM = 1.0
CT_MARGIN_MM = 70
SPIDER_TO_VERSE = np.zeros(256, np.uint8)
SPIDER_TO_VERSE[1 : L5 + 1], SPIDER_TO_VERSE[100], SPIDER_TO_VERSE[201:] = range(L5, 0, -1), CANAL_LABEL, DISC_LABEL
"""SPIDER numbers vertebrae upwards from L5, and uses 100 for the canal and 201 upwards for discs."""


class Pool(StrEnum):
    """The types of case, each with its own sampling weight.

    CT_IMAGE trains the generator to segment CT, so that it can pseudo-label UNLABELLED_CT.
    """

    WHOLE_MR = "whole_mr"
    BODIES_MR = "bodies_mr"
    WATER_MR = "water_mr"
    UNLABELLED_MR = "unlabelled_mr"
    CT = "ct"
    UNLABELLED_CT = "unlabelled_ct"
    CT_IMAGE = "ct_image"
    MASKS = "masks"
    PHANTOM = "phantom"

    @property
    def is_simulated(self) -> bool:
        return self.has_real_hu or self in (Pool.MASKS, Pool.PHANTOM)

    @property
    def has_real_hu(self) -> bool:
        return self in (Pool.CT, Pool.UNLABELLED_CT)

    @property
    def is_real_mr(self) -> bool:
        return not self.is_simulated and self is not Pool.CT_IMAGE


def get_source_pool(source: Source) -> Pool | None:
    """Return the pool of `source`, or None for a mask whose `label_kind` yields no case."""
    if not source.image:
        return Pool.MASKS if source.label_kind in ("whole", "organs") else None
    if source.modality != "MR":
        return Pool.CT if source.label_kind == "whole" else Pool.UNLABELLED_CT
    if not source.labels:
        return Pool.UNLABELLED_MR
    if source.fat_is_dark:
        return Pool.WATER_MR
    return Pool.BODIES_MR if source.label_kind == "bodies" else Pool.WHOLE_MR


def load_working_image(source: Source) -> Volume:
    """Return normalised MR, or CT in HU, at 1 mm."""
    assert source.image
    scan = read_volume(source.image)
    if source.modality == "MR":
        return normalise_scan(scan, Normalisation())
    return resample_to_working_grid(scan, 1.0)


def prepare_case(source: Source, *, as_image: bool = False) -> Case | None:
    """Return the case of `source`, or None with fewer than three labels. For `as_image`, see `make_ct_case`."""
    rng = np.random.default_rng(zlib.crc32(source.subject.encode()))
    labels = _read_labels(source)
    if labels and np.count_nonzero(np.bincount(labels.array.ravel())) < 4:
        return None
    if labels and not source.image:
        return _prepare_mask_case(labels, source.label_kind == "organs", rng)
    scan = load_working_image(source)
    resampled_labels = resample_labels(labels, scan.grid).array if labels else None
    if resampled_labels is not None and not resampled_labels.any():
        raise InputError("A training scan and its labels do not overlap in space.")
    if resampled_labels is not None and source.modality != "MR":
        box = compute_bounding_box(resampled_labels > 0, CT_MARGIN_MM)
        return make_ct_case(scan.array[box], resampled_labels[box], rng, as_image=as_image)
    case = make_mr_case(
        scan.array,
        resampled_labels,
        bodies_only=source.label_kind == "bodies",
        fat_is_dark=source.fat_is_dark,
        loose_outlines=source.loose_outlines,
    )
    if labels and source.label_kind != "bodies":
        for adjacent in _resample_adjacent_slices(labels, scan.grid):
            allow_adjacent_labels(case, adjacent)
    return case


def _resample_adjacent_slices(labels: Volume, grid: Grid) -> list[Array]:
    """Return `labels` on `grid`, shifted each way across thick slices, or nothing for thin slices.

    Within SLICE_CENTRE_MM of a slice's centre both have that slice's labels. Elsewhere they have those on either side.
    """
    spacing_xyz_mm = labels.grid.spacing_zyx_mm[::-1]
    if spacing_xyz_mm.max() < THICK_SLICE_MM:
        return []
    shift = np.zeros((4, 4))
    shift[:3, 3] = labels.ijk_to_lps[:3, spacing_xyz_mm.argmax()] * (0.5 - SLICE_CENTRE_MM / spacing_xyz_mm.max())
    return [resample_labels(Volume(labels.array, labels.ijk_to_lps + sign * shift), grid).array for sign in (-1, 1)]


def _read_labels(source: Source) -> Volume | None:
    if not source.labels:
        return None
    labels = read_volume(source.labels)
    values = np.rint(labels.array) if labels.array.dtype.kind == "f" else labels.array
    values = values.astype(np.uint8)
    return labels.with_array(SPIDER_TO_VERSE[values] if source.label_kind == "spider" else values)


def _prepare_mask_case(labels: Volume, has_organs: bool, rng: np.random.Generator) -> Case | None:
    spine = convert_organ_labels(labels.array) if has_organs else labels.array
    if len(np.unique(spine)) < 4:
        return None
    grid = make_working_grid(labels.grid, 1.0)
    centre_x = int(grid.to_index(labels.grid.to_lps(np.argwhere(spine).mean(axis=0)))[2])
    x_range = slice(max(centre_x - MASK_WIDTH_MM // 2, 0), centre_x + MASK_WIDTH_MM // 2)
    slab = Volume(np.zeros(grid.shape_zyx, bool), grid.ijk_to_lps).crop((slice(0, None), slice(0, None), x_range))
    mask = resample_labels(labels, slab.grid).array
    if has_organs:
        return make_trunk_mask_case(np.pad(mask, TRUNK_PADDING_MM), rng)
    return make_spine_mask_case(np.pad(mask[compute_bounding_box(mask > 0)], ((0, 0), (30, 45), (8, 8))), rng)


def load_cached_case(directory: Path, make_case: Callable[[], Case | None]) -> Case | None:
    """Return the case in `directory`, creating it with `make_case` on a cache miss."""
    if not directory.exists() and (case := make_case()):
        case.save(directory)
    return Case.load(directory) if directory.exists() else None


def load_cached_image(output_directory: Path, source: Source) -> Array:
    """Return `load_working_image(source)`, memory-mapped from the cache in `output_directory`."""
    path = output_directory / "images" / f"{source.key}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, load_working_image(source).array)
    return np.asarray(np.load(path, mmap_mode="c"))
