"""Initial estimate of each vertebra's coordinate frame, from the core of its body and from its neighbours."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import C1, T13, get_level_order
from SpineSynthLib.imaging.mask_operations import compute_squared_depths, find_mask_indices
from SpineSynthLib.imaging.volume import Array, Volume, transform_points

LEFT, BACK, UP = np.eye(3)
CORE_DEPTH_FRACTION = 0.7
SIZE_PER_RADIUS = 3.0
FRAGMENT_RADIUS_FRACTION = 0.62
MEDIAN_WINDOW_RADIUS = 2
ARCH_CENTROID_OFFSET_LEVELS = 0.15
FINE_CORE_BELOW_VOXELS = 12_000


@dataclass(frozen=True)
class LocalFrame:
    """A vertebra's coordinate frame.

    Attributes:
        centre_lps: The origin in LPS mm.
        axes: The left, posterior and superior unit vectors in LPS, as the columns of a 3x3 matrix.
        size_mm: The local pitch (height of a body plus a disc). It is the unit of constants named `*_LEVELS`.
    """

    centre_lps: Array
    axes: Array
    size_mm: float

    @property
    def up(self) -> Array:
        return self.axes[:, 2]

    def to_local(self, points_lps: Array) -> Array:
        """Convert (..., 3) points from LPS mm to this frame's (left, posterior, superior) mm."""
        return transform_points(points_lps, self.axes.T, -self.centre_lps @ self.axes)

    def to_lps(self, points_xyz: Array) -> Array:
        """Convert (..., 3) points from this frame's mm to LPS mm."""
        return transform_points(points_xyz, self.axes, self.centre_lps)

    def make_ijk_to_lps(self, origin_xyz_mm: Array, spacing_xyz_mm: Array | float) -> Array:
        """Return the 4x4 IJK-to-LPS matrix of a grid that is aligned with this frame; arguments are in this frame."""
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = self.axes * spacing_xyz_mm, self.to_lps(origin_xyz_mm)
        return matrix


@dataclass(frozen=True)
class BodyCore:
    """The thickest region of a mask: its centre, its inscribed radius and the LPS offset to the mask's centroid."""

    centre_lps: Array
    radius_mm: float
    to_centroid_mm: Array


def normalise_vectors(vectors: Array) -> Array:
    """Return `vectors` scaled to unit length along the last axis. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def compute_cross_product(first: Array, second: Array) -> Array:
    """Return the cross product of two 3-vectors, without the call overhead of `np.cross`."""
    (x1, y1, z1), (x2, y2, z2) = first, second
    return np.array([y1 * z2 - z1 * y2, z1 * x2 - x1 * z2, x1 * y2 - y1 * x2])


def make_axes(up: Array, back: Array = BACK) -> Array:
    """Return right-handed axes as columns, with the third along `up` and the second as close to `back` as possible."""
    left, up = normalise_vectors(compute_cross_product(back, up)), normalise_vectors(up)
    return np.array([left, compute_cross_product(up, left), up]).T


def make_axial_rotation(angle_deg: float | Array) -> Array:
    """Return the (..., 3, 3) matrices that rotate by `angle_deg` about z, to the patient's right."""
    cosine, sine = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    matrices = np.zeros((*np.shape(angle_deg), 3, 3))
    matrices[..., 0, 0] = matrices[..., 1, 1] = cosine
    matrices[..., 0, 1], matrices[..., 1, 0], matrices[..., 2, 2] = sine, -sine, 1
    return matrices


def get_mask_points_lps(mask: Volume) -> Array:
    """Return the (n, 3) LPS positions of the voxels of `mask`, in array order."""
    return mask.grid.to_lps(find_mask_indices(mask.array))


def find_body_core(mask: Volume) -> BodyCore:
    """Return the body core of a `mask` on the 1 mm working grid. Larger and more anterior candidates score higher."""
    stride = 1 if np.count_nonzero(mask.array) < FINE_CORE_BELOW_VOXELS else 2
    coarse_mask = mask.array[::stride, ::stride, ::stride]
    depth_mm = stride * np.sqrt(compute_squared_depths(coarse_mask), dtype=float)
    radius_mm = float(depth_mm.max())
    is_core = depth_mm > CORE_DEPTH_FRACTION * radius_mm
    component_ids = ndimage.label(is_core)[0][is_core]
    points = mask.grid.to_lps(find_mask_indices(is_core) * stride)
    weights = depth_mm[is_core] - CORE_DEPTH_FRACTION * radius_mm + 0.5
    anterior_weights = np.exp((points[:, 1].min() - points[:, 1]) / (1.5 * radius_mm))
    is_selected = component_ids == np.bincount(component_ids, weights * anterior_weights).argmax()
    centre = np.average(points[is_selected], axis=0, weights=weights[is_selected])
    return BodyCore(centre, radius_mm, mask.grid.to_lps(find_mask_indices(coarse_mask).mean(axis=0) * stride) - centre)


def compute_running_median(values: Array) -> Array:
    """Return the running median of `values` with radius `MEDIAN_WINDOW_RADIUS`, shifted inwards at the ends."""
    width = 2 * MEDIAN_WINDOW_RADIUS + 1
    starts = (np.arange(len(values)) - MEDIAN_WINDOW_RADIUS).clip(0, max(len(values) - width, 0))
    return np.array([np.median(values[start : start + width]) for start in starts])


def estimate_local_frames(cores: Mapping[int, BodyCore]) -> dict[int, LocalFrame]:
    """Return a frame for each label of `cores`. Fragments and the atlas use the axes of the nearest body."""
    labels = sorted(cores, key=lambda label: cores[label].centre_lps[2])
    radii_mm = np.array([cores[label].radius_mm for label in labels])
    has_bodies = radii_mm >= FRAGMENT_RADIUS_FRACTION * compute_running_median(radii_mm)
    body_labels = [label for label, has_body in zip(labels, has_bodies, strict=True) if has_body and label != C1]
    body_labels = body_labels or labels
    centres = np.array([cores[label].centre_lps for label in body_labels])
    if len(body_labels) == 1:
        up_vectors, sizes_mm = UP[None], np.array([SIZE_PER_RADIUS * cores[body_labels[0]].radius_mm])
    else:
        up_vectors = normalise_vectors(np.gradient(centres, axis=0) + 1e-3 * UP)
        level_order = get_level_order(T13 in cores)
        level_gaps = np.abs(np.diff([level_order.index(label) for label in body_labels]))
        pitches_mm = compute_running_median(np.linalg.norm(np.diff(centres, axis=0), axis=1) / level_gaps)
        sizes_mm = np.interp(np.arange(len(body_labels)), np.arange(len(pitches_mm)) + 0.5, pitches_mm)
        body_radii_mm = np.array([cores[label].radius_mm for label in body_labels])
        sizes_mm = np.maximum(sizes_mm, 1.8 * compute_running_median(body_radii_mm))

    frames = {}
    for label, core in cores.items():
        nearest_index = int(np.linalg.norm(centres - core.centre_lps, axis=1).argmin())
        up, size_mm = up_vectors[nearest_index], float(sizes_mm[nearest_index])
        centre = centres[nearest_index] + up * (up @ (core.centre_lps - centres[nearest_index]))
        axes = _orient_axes_to_arch(up, cores[body_labels[nearest_index]].to_centroid_mm / size_mm)
        frames[label] = LocalFrame(centre, axes, size_mm)
    return frames


def _orient_axes_to_arch(up: Array, to_centroid_levels: Array) -> Array:
    """Return axes rotated about `up` so that the posterior axis points to the centroid, which the arch displaces.

    The rotation tends to zero with the posterior component of `to_centroid_levels`, as for a body without an arch.
    """
    default_axes = make_axes(up)
    lateral_offset, posterior_offset, _ = to_centroid_levels @ default_axes
    lateral_weight = np.clip(posterior_offset / ARCH_CENTROID_OFFSET_LEVELS, 0, 1) ** 2
    return make_axes(up, default_axes @ (lateral_weight * lateral_offset, max(posterior_offset, 0) + 0.05, 0))
