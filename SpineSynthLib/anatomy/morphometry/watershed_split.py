"""Shape-based splitting of an unnumbered bone mask into vertebrae."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import L5, SACRUM, UNKNOWN_LEVEL, get_typical_pitch_mm
from SpineSynthLib.anatomy.local_frames import (
    BACK,
    BodyCore,
    LocalFrame,
    compute_running_median,
    estimate_local_frames,
    get_mask_points_lps,
    normalise_vectors,
)
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import compute_sagittal_slope_deg
from SpineSynthLib.imaging.volume import Array, Grid, Volume, compute_bounding_box

SUBSAMPLING_STEP = 2
MIN_RADIUS_MM, MAX_RADIUS_MM = 3.5, 24
CORE_DEPTH_FRACTION = 0.62
SUPPRESSION_WINDOW_MM = 22
PITCH_MM = (8, 62)
MAX_TILT_DEG = 65
SACRUM_VOLUME_RATIO = 1.7
SACRUM_WIDTH_LEVELS = 1.45
MAX_EXTENT_LEVELS = np.array([2.0, 3.4, 2.2])
MAX_SACRUM_EXTENT_LEVELS = np.array([2.0, 4.0, 5.0])
MAX_PITCH_RATIO = 1.35
MAX_CERVICAL_PITCH_MM, MIN_ATLAS_DEVIATION = 23, 0.45
MIN_LUMBAR_PITCH_MM, MIN_L5_SLOPE_DEG = 25, 6


@dataclass(frozen=True)
class BoneSplit:
    """The numbered label map, and whether its levels were counted from a labelled sacrum without a gap."""

    labels: Volume
    is_counted_from_sacrum: bool


def split_bone(labels: Volume) -> BoneSplit:
    """Number the `UNKNOWN_LEVEL` bone of `labels` (1 mm working grid). Bone outside every vertebra keeps that label."""
    split_labels = labels.with_array(labels.array.copy())
    box = compute_bounding_box(labels.array == UNKNOWN_LEVEL, 2)
    crop = split_labels.crop(box)
    bone = crop.with_array(crop.array == UNKNOWN_LEVEL)
    depth_mm = _compute_depth_mm(bone)
    cores = _select_core_chain(*_find_core_candidates(bone.grid, depth_mm))[:L5]
    if not cores:
        return BoneSplit(split_labels, False)
    has_atlas = _ends_in_atlas(cores)
    lowest_level = len(cores) if has_atlas else L5
    frames = list(estimate_local_frames(dict(zip(range(lowest_level, 0, -1), cores, strict=False))).values())
    assignments, points = _assign_voxels_to_frames(bone, depth_mm, frames), get_mask_points_lps(bone)

    sacrum = labels.with_array(labels.array == SACRUM)
    has_sacrum_label = bool(sacrum.array.any())
    sacral_count = 0 if has_sacrum_label else _count_sacral_segments(assignments, points, frames)
    pitches_mm = np.linalg.norm(np.diff([core.centre_lps for core in cores[sacral_count:]], axis=0), axis=1)
    is_above_sacrum = has_sacrum_label and bool(
        np.linalg.norm(get_mask_points_lps(sacrum) - frames[0].centre_lps, axis=1).min() < 1.1 * frames[0].size_mm
    )
    if is_above_sacrum or sacral_count:
        lowest_level = L5
    elif not has_atlas:
        lowest_level = _estimate_lowest_level(frames)
    voxel_labels = np.full(len(assignments), UNKNOWN_LEVEL, np.uint8)
    for index, frame in enumerate(frames):
        member_indices = np.flatnonzero(assignments == index)
        if index < sacral_count:
            label, max_extent_levels = SACRUM, MAX_SACRUM_EXTENT_LEVELS
        else:
            label, max_extent_levels = lowest_level - (index - sacral_count), MAX_EXTENT_LEVELS
        max_extent_mm = max_extent_levels * max(frame.size_mm, 20)
        is_within_extent = (np.abs(frame.to_local(points[member_indices])) < max_extent_mm).all(axis=1)
        voxel_labels[member_indices[is_within_extent]] = label
    crop.array[bone.array] = voxel_labels
    is_evenly_spaced = len(pitches_mm) > 0 and bool(
        np.abs(np.log(pitches_mm / compute_running_median(pitches_mm))).max() < np.log(MAX_PITCH_RATIO)
    )
    return BoneSplit(split_labels, is_above_sacrum and is_evenly_spaced)


def _compute_depth_mm(bone: Volume) -> Array:
    """Return the distance transform of `bone`, subsampled by `SUBSAMPLING_STEP`."""
    # The minimum filter preserves discs that are thinner than the subsampling step.
    eroded = ndimage.minimum_filter(bone.array, SUBSAMPLING_STEP)
    coarse = eroded[::SUBSAMPLING_STEP, ::SUBSAMPLING_STEP, ::SUBSAMPLING_STEP]
    return ndimage.distance_transform_edt(np.pad(coarse, 1), SUBSAMPLING_STEP)[1:-1, 1:-1, 1:-1]


def _find_core_candidates(grid: Grid, depth_mm: Array) -> tuple[list[BodyCore], Array]:
    """Return the regions of near-maximal `depth_mm` for their z, in caudal-to-cranial order, and a 0-1 weight each."""
    local_max_depth = ndimage.maximum_filter1d(depth_mm.max(axis=(1, 2)), SUPPRESSION_WINDOW_MM // SUBSAMPLING_STEP)
    thresholds_mm = np.maximum(CORE_DEPTH_FRACTION * local_max_depth, MIN_RADIUS_MM)
    components, _ = ndimage.label(depth_mm > thresholds_mm[:, None, None])
    candidates = []
    for component_id, box in enumerate(ndimage.find_objects(components), start=1):
        component_depth = np.where(components[box] == component_id, depth_mm[box], 0)
        centre = np.array(ndimage.center_of_mass(component_depth**2)) + [axis.start for axis in box]
        if component_depth.max() < MAX_RADIUS_MM:
            core = BodyCore(grid.to_lps(SUBSAMPLING_STEP * centre), float(component_depth.max()), np.zeros(3))
            candidates.append((core, np.sum(component_depth**2)))
    candidates.sort(key=lambda candidate: candidate[0].centre_lps[2])
    heights, masses = np.array([(core.centre_lps[2], mass) for core, mass in candidates]).reshape(-1, 2).T
    is_in_window = np.abs(heights - heights[:, None]) < SUPPRESSION_WINDOW_MM
    return [core for core, _ in candidates], np.sqrt(masses / (is_in_window * masses).max(axis=1, initial=0))


def _select_core_chain(cores: list[BodyCore], weights: Array) -> list[BodyCore]:
    """Return the chain of `cores`, about one pitch apart, that maximises the sum of `weights` minus a tilt penalty."""
    centres = np.array([core.centre_lps for core in cores]).reshape(-1, 3)
    radii = np.array([core.radius_mm for core in cores])
    scores, predecessors = weights.copy(), np.full(len(cores), -1)
    for index in range(1, len(cores)):
        steps = centres[index] - centres[:index]
        lengths = np.linalg.norm(steps, axis=1) + 1e-9
        tilt_cosines = steps[:, 2] / lengths
        min_lengths = np.maximum(PITCH_MM[0], 0.9 * (radii[index] + radii[:index]))
        is_feasible = (lengths > min_lengths) & (lengths < PITCH_MM[1])
        is_feasible &= tilt_cosines > np.cos(np.radians(MAX_TILT_DEG))
        gains = np.where(is_feasible, scores[:index] - 0.25 - 0.9 * (1 - tilt_cosines**2), 0)
        if gains.max() > 0:
            scores[index], predecessors[index] = weights[index] + gains.max(), gains.argmax()
    chain = [int(scores.argmax())] if cores else []
    while chain and predecessors[chain[-1]] >= 0:
        chain.append(int(predecessors[chain[-1]]))
    return [cores[index] for index in chain[::-1]]


def _ends_in_atlas(cores: list[BodyCore]) -> bool:
    """Return whether the last step of a cervical chain deviates into a lateral mass of the atlas."""
    if len(cores) < 4:
        return False
    *previous_steps, last_step = np.diff([core.centre_lps for core in cores[-6:]], axis=0)
    is_cervical = np.median(np.linalg.norm(previous_steps, axis=1)) < MAX_CERVICAL_PITCH_MM
    lateral_deviation = abs(normalise_vectors(last_step)[0] - normalise_vectors(previous_steps[-1])[0])
    return bool(is_cervical and lateral_deviation > MIN_ATLAS_DEVIATION)


def _assign_voxels_to_frames(bone: Volume, depth_mm: Array, frames: list[LocalFrame]) -> Array:
    """Return the index into `frames` for each voxel of `bone`, in array order.

    A watershed seeded in each body and its arch separates adjacent vertebrae at their joints. A component without a
    seed, such as a spinous process in a thin slab, is assigned to the body anterior and slightly cranial to it.
    """
    from skimage.segmentation import watershed  # slow to import

    points = get_mask_points_lps(bone)
    seeds = np.zeros(len(points), np.uint8)
    for marker, frame in enumerate(frames, start=1):
        near_indices = np.flatnonzero(np.abs(points[:, 2] - frame.centre_lps[2]) < 1.6 * frame.size_mm)
        x, y, z = (frame.to_local(points[near_indices]) / frame.size_mm).T
        is_body_or_arch = (np.hypot(x, y) < 0.3) | ((y > 0.8) & (np.hypot(x, y) < 1.3))
        seeds[near_indices[(np.abs(z + 0.05) < 0.1) & is_body_or_arch]] = marker
    markers = np.zeros(bone.array.shape, np.uint8)
    markers[bone.array] = seeds
    elevation = 255 - ndimage.uniform_filter(bone.array * np.uint8(100), 5)
    upsampling_indices = np.ix_(*(np.arange(size) // SUBSAMPLING_STEP for size in elevation.shape))
    elevation -= (5 * depth_mm.clip(0, 30)).astype(np.uint8)[upsampling_indices]
    assignments = watershed(elevation, markers, mask=bone.array)[bone.array].astype(int) - 1

    if (is_unassigned := assignments < 0).any():
        markers[bone.array] = is_unassigned
        component_ids = ndimage.label(markers)[0][bone.array][is_unassigned] - 1
        sums = np.stack([np.bincount(component_ids, coordinates) for coordinates in points[is_unassigned].T], 1)
        centroids = sums / np.bincount(component_ids)[:, None]
        offsets = np.array([frame.to_local(centroids) / frame.size_mm - (0, 0, -0.3) - BACK for frame in frames])
        assignments[is_unassigned] = np.linalg.norm(offsets * (0.4, 0.4, 1), axis=-1).argmin(axis=0)[component_ids]
    return assignments


def _count_sacral_segments(assignments: Array, points: Array, frames: list[LocalFrame]) -> int:
    """Return how many caudal `frames` belong to a sacrum: a wide segment, much larger than the vertebrae above it."""
    voxel_counts = np.bincount(assignments, minlength=len(frames))
    for index in reversed(range(min(4, len(frames) - 1))):
        pitch_above_mm = np.median([frame.size_mm for frame in frames[index + 1 : index + 5]])
        is_large = voxel_counts[index] > SACRUM_VOLUME_RATIO * voxel_counts[index + 1 : index + 4].max()
        if is_large and pitch_above_mm > MAX_CERVICAL_PITCH_MM:
            min_x, max_x = np.percentile(points[assignments == index, 0], (10, 90))
            if max_x - min_x > SACRUM_WIDTH_LEVELS * pitch_above_mm:
                return index + 1
    return 0


def _estimate_lowest_level(frames: list[LocalFrame]) -> int:
    """Return the most caudal vertebra's level: L5 at the base of a lordosis, else the best match to adult pitches."""
    sizes_mm = np.array([frame.size_mm for frame in frames])
    slopes_deg = compute_sagittal_slope_deg(np.array([frame.up for frame in frames[:4]]))
    if sizes_mm[0] > MIN_LUMBAR_PITCH_MM and slopes_deg[0] - max(slopes_deg[-1], 0) > MIN_L5_SLOPE_DEG:
        return L5
    candidates = np.arange(min(len(frames) + 1, L5), L5 + 1)
    residuals = np.log(sizes_mm / get_typical_pitch_mm(candidates[:, None] - np.arange(len(frames))))
    return int(candidates[(residuals.var(axis=1) + 0.3 * residuals.mean(axis=1) ** 2).argmin()])
