"""Candidate fixes of a label map on the 1 mm working grid, from the bone probability and from connectivity."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.label_maps import extract_label_masks
from SpineSynthLib.anatomy.levels import LEVELS, SACRUM, UNKNOWN_LEVEL
from SpineSynthLib.anatomy.segmentation.spot import Fix
from SpineSynthLib.imaging.mask_operations import dilate_mask, find_mask_indices
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

MIN_ERROR_PROBABILITY = 0.38
BENEFIT_EXPONENT = 3
"""A fix is accepted only if most of it is right, so its expected benefit grows faster than the error probability."""
CELL_VOXELS = 3
RADIUS_VOXELS = 17
PEAK_QUOTAS = (24, 12, 3)
"""The number of peaks per action near the bodies, near the arches and near the sacrum."""
MIN_FIX_VOXELS = 30
MAX_ISLAND_VOXELS = 300
ISLAND_ERROR_PROBABILITY = 0.4
FULL_CONTACT_FRACTION = 0.3
"""A fragment with this fraction of its surface on another vertebra is taken to belong to that vertebra."""

_FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class Proposal:
    """A fix, and a score that increases with the error volume that it is expected to remove."""

    fix: Fix
    benefit: float


def propose_fragment_fixes(labels: Volume, available: Array) -> Iterator[Proposal]:
    """Yield a fix for the components that are detached from the largest component of their vertebra.

    A fragment in contact with another vertebra is reassigned to it, and a small isolated one is removed.

    Args:
        labels: The label map.
        available: The mask of the voxels that may be proposed. A fragment with any other voxel is skipped.
    """
    for label, mask in extract_label_masks(labels).items():
        if label not in LEVELS:
            continue
        components, component_count = ndimage.label(mask.array)
        if component_count == 1:
            continue
        voxel_counts = np.bincount(components[mask.array])
        voxel_counts[voxel_counts.argmax()] = 0
        origin = np.rint(labels.grid.to_index(mask.grid.to_lps(np.zeros(3)))).astype(int)
        box = tuple(map(slice, origin, origin + mask.array.shape))
        for component_id in np.flatnonzero(voxel_counts >= MIN_FIX_VOXELS):
            fragment_box = compute_bounding_box(components == component_id, 1)
            fragment, voxel_count = components[fragment_box] == component_id, voxel_counts[component_id]
            if not available[box][fragment_box][fragment].all():
                continue
            surrounding_labels = labels.array[box][fragment_box][ndimage.binary_dilation(fragment) & ~fragment]
            contact_counts = np.bincount(surrounding_labels, minlength=UNKNOWN_LEVEL + 1)
            contact_counts[[0, UNKNOWN_LEVEL]] = 0
            if neighbour := int(contact_counts.argmax()):
                probability = min(contact_counts[neighbour] / len(surrounding_labels) / FULL_CONTACT_FRACTION, 1)
            else:
                probability = ISLAND_ERROR_PROBABILITY if voxel_count <= MAX_ISLAND_VOXELS else 0
            if probability >= MIN_ERROR_PROBABILITY:
                fix = _make_fix(mask.crop(fragment_box), fragment, label, neighbour)
                yield Proposal(fix, float(voxel_count * probability**BENEFIT_EXPONENT))


def propose_outline_fixes(
    labels: Volume, bone_probability: Array, bodies: Array, available: Array
) -> Iterator[Proposal]:
    """Yield disjoint fixes that add or remove the connected uncertain voxels around each peak of uncertainty.

    Args:
        labels: The label map.
        bone_probability: The probability of bone, on the same grid.
        bodies: The label map of the vertebral bodies.
        available: The mask of the voxels that may be proposed.
    """
    is_bone, zones = labels.array > 0, _make_search_zones(labels.array, bodies)
    for is_removal in (False, True):
        if is_removal:
            candidates = (bone_probability <= 1 - MIN_ERROR_PROBABILITY) & is_bone & available
        else:
            candidates = (bone_probability >= MIN_ERROR_PROBABILITY) & ~is_bone & available
        voxels = tuple(find_mask_indices(candidates).T)
        benefits = _compute_benefits(bone_probability[voxels], is_removal)
        for cell in _find_peaks(voxels, benefits, zones):
            peak = cell * CELL_VOXELS + CELL_VOXELS // 2
            window = tuple(map(slice, (peak - RADIUS_VOXELS).clip(0), peak + RADIUS_VOXELS + 1))
            crop = labels.crop(window)
            offsets = np.ogrid[tuple(slice(0, size) for size in crop.array.shape)]
            squared_distances = sum(
                (offset - min(index, RADIUS_VOXELS)) ** 2 for offset, index in zip(offsets, peak, strict=True)
            )
            label = int(crop.array.flat[np.where(crop.array > 0, squared_distances, np.inf).argmin()])
            if not label:
                continue
            if is_removal:
                is_eligible = crop.array == label
            else:  # The margin prevents an addition from fusing two vertebrae.
                is_eligible = ~dilate_mask((crop.array > 0) & (crop.array != label), 1)
            mask = candidates[window] & is_eligible & (squared_distances <= RADIUS_VOXELS**2)
            mask = _select_largest_component(mask)
            if np.count_nonzero(mask) >= MIN_FIX_VOXELS:
                candidates[window] &= ~mask
                fix = _make_fix(crop, mask, label, 0) if is_removal else _make_fix(crop, mask, 0, label)
                yield Proposal(fix, float(_compute_benefits(bone_probability[window][mask], is_removal).sum()))


def _compute_benefits(bone_probabilities: Array, is_removal: bool) -> Array:
    return (1 - bone_probabilities if is_removal else bone_probabilities).astype(np.float32) ** BENEFIT_EXPONENT


def _make_search_zones(labels: Array, bodies: Array) -> list[tuple[Array, int]]:
    """Return disjoint masks of cells near a body, near another part of a vertebra and near the sacrum, with quotas.

    Without a quota per zone, the arches and the sacrum, which are the least certain, would have all the peaks.
    """
    subsampled = np.s_[::CELL_VOXELS, ::CELL_VOXELS, ::CELL_VOXELS]
    cell_labels = labels[subsampled]
    near_body = dilate_mask(bodies[subsampled] > 0, 1)
    near_vertebra = dilate_mask((cell_labels > 0) & (cell_labels != SACRUM), 2)
    near_sacrum = dilate_mask(cell_labels == SACRUM, 2)
    zones = near_body, near_vertebra & ~near_body, near_sacrum & ~near_vertebra
    return list(zip(zones, PEAK_QUOTAS, strict=True))


def _find_peaks(voxels: tuple[Array, ...], benefits: Array, zones: list[tuple[Array, int]]) -> Array:
    """Return the (n, 3) cell indices of the highest local maxima of the density of `benefits` in each zone."""
    shape = zones[0][0].shape
    cells = np.ravel_multi_index(tuple(indices // CELL_VOXELS for indices in voxels), shape)
    sums = np.bincount(cells, benefits, np.prod(shape)).reshape(shape).astype(np.float32)
    density = ndimage.gaussian_filter(sums, 1, truncate=2)
    is_peak = (density > 0) & (density == ndimage.maximum_filter(density, 3))
    peaks = []
    for zone, quota in zones:
        is_selected = is_peak & zone
        peaks.append(np.argwhere(is_selected)[np.argsort(-density[is_selected], kind="stable")[:quota]])
    return np.concatenate(peaks)


def _select_largest_component(mask: Array) -> Array:
    components, _ = ndimage.label(mask, _FULL_CONNECTIVITY)
    return mask & (components == np.bincount(components[mask], minlength=1).argmax())


def _make_fix(crop: Volume, mask: Array, old_label: int, new_label: int) -> Fix:
    """Return a fix whose mask is `mask`, on the grid of `crop`, cropped to its bounding box."""
    box = compute_bounding_box(mask)
    return Fix(crop.crop(box).with_array(mask[box].copy()), old_label, new_label)
