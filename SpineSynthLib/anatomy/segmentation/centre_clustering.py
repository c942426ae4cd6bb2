"""Instance segmentation by clustering of votes: each bone voxel's predicted position of its vertebral body's centre."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.nearest_points import find_nearest_points
from SpineSynthLib.imaging.mask_operations import find_mask_indices, select_rows
from SpineSynthLib.imaging.volume import Array, expand_box
from SpineSynthLib.synthesis.outputs import InstanceMaps

VOTE_STRIDE = 5
VOTE_BLUR_MM = 3.0
VOTE_BIN_MM = 2.0
MAX_VOTE_DISTANCE_MM = 30
MIN_BODY_MM3 = 300
MIN_NEIGHBOUR_SIZE_FRACTION = 0.2
MERGE_DISTANCE_FRACTION = 0.5
"""Two clusters are merged if their distance is below this fraction of the cube root of their total volume."""
FRAGMENT_SIZE_FRACTION = 0.1
OUTLIER_VOTE_MM = 28
MAX_LATERAL_FRACTION = 0.9
"""The sine of 64 degrees, more than the coronal tilt in a curve of 120 degrees."""


@dataclass(frozen=True)
class VertebraInstance:
    """One vertebra on the 1 mm working grid.

    Attributes:
        centre: The zyx centre of the vote cluster.
        voxels: (n, 3) zyx indices.
        body: (n,) mask of the voxels that belong to the vertebral body.
        vote_residuals: (n,) distances in mm from each voxel's vote to `centre`.
    """

    centre: Array
    voxels: Array
    body: Array
    vote_residuals: Array

    def compute_level_probabilities(self, instance_maps: InstanceMaps) -> Array:
        """Return the (samples, 25) mean level probabilities over the body, or over all voxels if there is no body."""
        voxels = select_rows(self.voxels, self.body) if self.body.any() else self.voxels
        return instance_maps.levels[:, *(voxels[::7].T // 8)].mean(axis=1)


def find_instances(
    vertebra: Array, body: Array, instance_maps: InstanceMaps, scanned: Array | None = None
) -> list[VertebraInstance]:
    """Return the instances in the mask `vertebra`, in caudal-to-cranial order.

    Args:
        vertebra: The mask of all vertebrae, on the 1 mm working grid.
        body: The mask of the spinal column; vertebra voxels inside it count as vertebral body.
        instance_maps: The generator's offsets and level probabilities.
        scanned: The mask of the field of view. None is the whole grid.
    """
    scanned = np.ones_like(vertebra) if scanned is None else scanned
    voxels, is_body = find_mask_indices(vertebra), body[vertebra]
    if np.count_nonzero(is_body) < MIN_BODY_MM3:
        return []
    # The offsets are relative to the centres of 2x2x2 cells.
    cells = voxels // 2
    votes = cells * 2.0 + 0.5
    votes += instance_maps.offsets[*cells.T]
    body_centres = find_body_centres(votes[np.flatnonzero(is_body)[::VOTE_STRIDE]], scanned, VOTE_STRIDE)
    centres = _append_cranial_arch_centre(body_centres, select_rows(votes, ~is_body))
    residuals_mm, nearest_indices = find_nearest_points(votes, centres)
    assignments = _reassign_components(voxels, nearest_indices, residuals_mm)
    moved = np.flatnonzero(assignments != nearest_indices)
    residuals_mm[moved] = np.linalg.norm(votes[moved] - centres[assignments[moved]], axis=1)
    instances = [
        VertebraInstance(centre, select_rows(voxels, is_member), is_body[is_member], residuals_mm[is_member])
        for index, centre in enumerate(centres)
        if (is_member := assignments == index).any()
    ]
    if len(instances) > 1 and _is_arch_fragment(instances[-1], instances[-2], scanned):
        return instances[:-1]
    return instances


def _is_near_edge(centres: Array, distances: Array | float, scanned: Array) -> Array:
    """Return whether a step of `distances` along any axis from each of the (n, 3) `centres` ends outside `scanned`."""
    ends = centres.T[:, None] + np.hstack([np.eye(3), -np.eye(3)])[..., None] * distances
    return ~ndimage.map_coordinates(scanned, ends, order=0, mode="grid-constant").all(axis=0)


def _is_arch_fragment(top: VertebraInstance, below: VertebraInstance, scanned: Array) -> bool:
    """Return whether `top` is much smaller than `below` and has no body although its centre is within `scanned`."""
    in_view = not _is_near_edge(top.centre[None], 0, scanned)[0]
    has_body = np.count_nonzero(top.body) >= MIN_BODY_MM3
    return bool(in_view and not has_body and len(top.voxels) < MIN_NEIGHBOUR_SIZE_FRACTION * len(below.voxels))


def _find_density_peaks(votes: Array) -> Array:
    """Return the (n, 3) local maxima of the density of the (m, 3) `votes`."""
    origin = votes.min(axis=0) - VOTE_BIN_MM
    bins = ((votes - origin) / VOTE_BIN_MM).astype(int)
    shape = bins.max(axis=0) + 2
    counts = np.bincount(np.ravel_multi_index(bins.T, shape), minlength=shape.prod()).reshape(shape)
    density = ndimage.gaussian_filter(counts.astype(np.float32), VOTE_BLUR_MM / VOTE_BIN_MM, mode="constant")
    is_peak = (density == ndimage.maximum_filter(density, 5)) & (density > 1e-3 * density.max())
    return origin + (np.argwhere(is_peak) + 0.5) * VOTE_BIN_MM


def find_body_centres(votes: Array, scanned: Array, voxels_per_vote: int) -> Array:
    """Return the (n, 3) cluster centres of the body `votes`, sorted by z, without spurious clusters."""
    votes = votes.clip(-MAX_VOTE_DISTANCE_MM, np.add(scanned.shape, MAX_VOTE_DISTANCE_MM))
    centres = _find_density_peaks(votes)
    centres = centres[centres[:, 0].argsort()]
    while True:
        distances_mm, assignments = find_nearest_points(votes, centres)
        sizes = np.bincount(assignments, distances_mm < MAX_VOTE_DISTANCE_MM / 2, len(centres)) * voxels_per_vote
        spurious_index = _find_spurious_cluster(centres, sizes, scanned)
        if spurious_index is None:
            medians = np.array([np.median(votes[assignments == index], axis=0) for index in range(len(centres))])
            return _select_largest_chain(medians, sizes)
        centres = np.delete(centres, spurious_index, axis=0)


def _select_largest_chain(centres: Array, sizes: Array) -> Array:
    """Split `centres` into chains at long or sideways steps, and return the chain with the largest total of `sizes`.

    A step may skip one vertebra, unless it is mostly horizontal or one of its two clusters is small.
    """
    steps = np.diff(centres, axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    if not len(steps):
        return centres
    median_lengths = compute_median_steps(lengths)
    is_suspect = (np.minimum(sizes[1:], sizes[:-1]) < 0.4 * np.median(sizes)) | (steps[:, 0] < 0.6 * lengths)
    is_long = lengths > np.where(is_suspect, 1.5, 3.4) * median_lengths
    is_sideways = np.abs(steps[:, 2]) > MAX_LATERAL_FRACTION * lengths
    chain_ids = np.r_[0, (is_long | is_sideways).cumsum()]
    return centres[chain_ids == np.bincount(chain_ids, sizes).argmax()]


def compute_median_steps(lengths: Array) -> Array:
    """Return the median of the step `lengths` in a window of up to 7 elements around each step."""
    return np.array([np.median(lengths[max(index - 3, 0) : index + 4]) for index in range(len(lengths))])


def _find_spurious_cluster(centres: Array, sizes: Array, scanned: Array) -> int | None:
    """Return the index of the smallest cluster that is too small or too close to a larger one, or None."""
    if len(centres) == 1:
        return None
    is_spurious = sizes < MIN_BODY_MM3
    for first, second in combinations(range(len(centres)), 2):
        step, cube_side = centres[first] - centres[second], np.cbrt(sizes[first] + sizes[second])
        side_by_side = abs(step[0]) < 0.25 * cube_side
        if side_by_side or np.linalg.norm(step) < MERGE_DISTANCE_FRACTION * cube_side:
            is_spurious[first if sizes[first] < sizes[second] else second] = True
    neighbour_sizes = np.maximum(np.r_[0, sizes[:-1]], np.r_[sizes[1:], 0])
    # A small cluster is exempt at an end that the field of view truncates, and elsewhere if it fills a gap.
    is_exempt = _is_near_edge(centres, 0.3 * np.cbrt(neighbour_sizes), scanned)
    is_exempt[1:-1] = np.linalg.norm(centres[2:] - centres[:-2], axis=1) > 1.9 * np.cbrt(neighbour_sizes[1:-1])
    is_spurious |= (sizes < MIN_NEIGHBOUR_SIZE_FRACTION * neighbour_sizes) & ~is_exempt
    return int(np.where(is_spurious, sizes, np.inf).argmin()) if is_spurious.any() else None


def _append_cranial_arch_centre(centres: Array, arch_votes: Array) -> Array:
    """Append a cranial centre if enough `arch_votes` lie there: the atlas, or a vertebra whose body is out of view."""
    if len(centres) < 2:
        return centres
    step = centres[-1] - centres[-2]
    cranial_votes = arch_votes[(arch_votes - centres[-1]) @ step / (step @ step) > 0.55]
    cranial_votes = cranial_votes[np.linalg.norm(cranial_votes - centres[-1] - step, axis=1) < np.linalg.norm(step)]
    return np.vstack([centres, np.median(cranial_votes, axis=0)]) if len(cranial_votes) >= MIN_BODY_MM3 else centres


def _reassign_components(voxels: Array, assignments: Array, residuals_mm: Array) -> Array:
    """Return the corrected instance index of each of `voxels`, or -1 for none.

    A connected component with mostly outlier votes is discarded. A small component that is disconnected from its
    instance and adjacent to another is reassigned to that one.
    """
    indices = voxels - voxels.min(axis=0)
    labels = np.zeros(indices.max(axis=0) + 1, np.uint8)
    flat_indices = np.ravel_multi_index(tuple(indices.T), labels.shape)
    labels.ravel()[flat_indices] = assignments + 1
    outlier_mask = np.zeros(labels.shape, bool)
    outlier_mask.ravel()[flat_indices[residuals_mm > OUTLIER_VOTE_MM]] = True
    for label, label_box in enumerate(ndimage.find_objects(labels), start=1):
        if label_box is None:
            continue
        label_crop, outlier_crop = labels[expand_box(label_box)], outlier_mask[expand_box(label_box)]
        mask = label_crop == label
        components, component_count = ndimage.label(mask)
        if component_count == 1 and not (outlier_crop & mask).any():
            continue
        sizes = np.bincount(components[mask])[1:]
        for component_id, box in enumerate(ndimage.find_objects(components), start=1):
            padded_box, size = expand_box(box), sizes[component_id - 1]
            component = components[padded_box] == component_id
            if outlier_crop[padded_box][component].mean() > 0.5:
                label_crop[padded_box][component] = 0
            elif size < FRAGMENT_SIZE_FRACTION * sizes.max():
                adjacent_labels = label_crop[padded_box][ndimage.binary_dilation(component) & ~component]
                if np.count_nonzero(adjacent_labels) > 0.3 * size ** (2 / 3):
                    label_crop[padded_box][component] = np.bincount(adjacent_labels[adjacent_labels > 0]).argmax()
    return labels.ravel()[flat_indices].astype(int) - 1
