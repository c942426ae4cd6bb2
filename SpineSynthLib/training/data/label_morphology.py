"""Inference of bodies, discs and canal from whole-vertebra labels on a 1 mm grid."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.levels import LEVEL_NAMES, SACRUM
from SpineSynthLib.imaging.mask_operations import dilate_mask
from SpineSynthLib.imaging.volume import Array, compute_bounding_box
from SpineSynthLib.training.data.tissues import Tissue, sample_smooth_noise

CORD_END_LEVEL = 20
MIN_VERTEBRA_MM3 = 600
ALIGNMENT_FRACTION = 0.3
SAC_SHAPES = {1: (1.4, 1.2), 4: (1.65, 1.3), 7: (1.6, 1.3), 10: (1.15, 1.15), 19: (1.2, 1.1), 23: (1.3, 1.05)}
"""Per level: the dural sac's width-to-depth ratio, and its size relative to the canal's largest inscribed sphere."""


def mask_anterior(mask: Array) -> Array:
    """Return the voxels anterior to the first marked voxel of each anteroposterior line."""
    return ~np.maximum.accumulate(mask, axis=1)


def mask_posterior(mask: Array) -> Array:
    """Return the voxels posterior to the last marked voxel of each anteroposterior line."""
    return mask_anterior(mask[:, ::-1])[:, ::-1]


def compute_centreline(mask: Array, axis: int) -> Array:
    """Return the (z, 1, 1) mean position of `mask` along `axis` (1 or 2) per slice, extended past its ends."""
    counts = mask.sum(axis=3 - axis)
    z_indices = np.flatnonzero(counts.any(axis=1))
    means = counts[z_indices] @ np.arange(counts.shape[1]) / counts[z_indices].sum(axis=1)
    return ndimage.gaussian_filter1d(np.interp(np.arange(len(mask)), z_indices, means), 4)[:, None, None]


def extract_body(vertebra: Array) -> Array:
    """Return the body of a `vertebra` mask: the thickest component after an opening that removes the pedicles."""
    box = compute_bounding_box(vertebra, 2)
    depth = ndimage.distance_transform_edt(vertebra[box])
    radius = 0.68 * depth.max()
    cores, _ = ndimage.label(depth > radius)
    core = cores == cores.flat[depth.argmax()]
    body = np.zeros_like(vertebra)
    body[box] = vertebra[box] & (ndimage.distance_transform_edt(~core) < 1.5 * radius + 1)
    return body


def infer_discs(bodies: Sequence[Array]) -> Array:
    """Return the voxels between consecutive `bodies`: within 16 mm of both along the line through their centroids."""
    discs = np.zeros_like(bodies[0])
    for upper, lower in pairwise(bodies):
        box = compute_bounding_box(upper | lower, 2)
        axis = np.subtract(ndimage.center_of_mass(upper[box]), ndimage.center_of_mass(lower[box]))
        gap = np.argwhere(~(upper[box] | lower[box]) & dilate_mask(upper[box], 14) & dilate_mask(lower[box], 14))
        between = np.ones(len(gap), bool)
        for body, direction in ((upper, 1), (lower, -1)):
            offsets = np.arange(1, 17, 1.5)[:, None, None] * direction * axis / np.linalg.norm(axis)
            between &= ndimage.map_coordinates(body[box], (gap + offsets).T, order=0).any(axis=1)
        discs[box][tuple(gap[between].T)] = True
    return discs


def infer_spine_tissues(labels: Array, rng: np.random.Generator) -> Array:
    """Return a `Tissue` map of the spine from VerSe `labels`; all other voxels are `Tissue.SOFT`."""
    result = np.full(labels.shape, Tissue.SOFT, np.uint8)
    box = compute_bounding_box(labels > 0, 6)
    labels, tissue = labels[box], result[box]
    levels, bodies = _extract_bodies(labels)
    sacrum = labels == SACRUM
    upper_sacrum = sacrum & dilate_mask(bodies[-1], 30) if sacrum.any() else sacrum
    discs = infer_discs([*bodies, upper_sacrum] if upper_sacrum.any() else bodies)
    contacts = find_label_contacts(labels)
    column = np.any(bodies, axis=0) | discs
    arches = (labels > 0) & ~column & ~sacrum

    flava = ndimage.binary_closing(arches, np.ones((13, 1, 1)))
    noise = sample_smooth_noise(labels.shape, 8, rng)
    tissue[(flava & (noise > -0.6)) | (ndimage.binary_dilation(column) & (noise > -0.2))] = Tissue.LIGAMENT
    _draw_canal(tissue, labels, levels, bodies, (labels > 0) | discs, flava, rng)
    tissue[arches], tissue[column], tissue[sacrum] = Tissue.ARCH, Tissue.BODY, Tissue.SACRUM
    tissue[contacts] = Tissue.LIGAMENT
    tissue[discs | (contacts & column)] = Tissue.ANNULUS
    tissue[ndimage.binary_erosion(discs) & ~dilate_mask(~(column | sacrum), 4)] = Tissue.NUCLEUS
    return result


def _extract_bodies(labels: Array) -> tuple[list[int], list[Array]]:
    """Return the levels that have a body, and the masks of those bodies.

    The thickest part of a truncated vertebra may be its arch. Its body is then the part aligned with the adjacent body.
    """
    counts = np.bincount(labels.ravel(), minlength=256)
    levels = [level for level in LEVEL_NAMES if level not in (1, SACRUM) and counts[level] > MIN_VERTEBRA_MM3]
    bodies = [extract_body(labels == level) for level in levels]
    border_labels, middle = np.unique(labels[compute_bounding_box(labels > 0)][np.r_[:3, -3:0]]), len(levels) // 2
    for indices in (range(middle, -1, -1), range(middle, len(levels))):
        for inner, outer in pairwise(indices):
            if levels[outer] in border_labels:
                footprint = ndimage.binary_dilation(bodies[inner].any(axis=0), iterations=3)
                if np.count_nonzero(bodies[outer] & footprint) < ALIGNMENT_FRACTION * np.count_nonzero(bodies[outer]):
                    bodies[outer] = (labels == levels[outer]) & footprint
    nonempty = [index for index, body in enumerate(bodies) if body.any()]
    return [levels[index] for index in nonempty], [bodies[index] for index in nonempty]


def find_label_contacts(labels: Array) -> Array:
    """Return the voxels where two vertebrae touch. Labels from coarse scans omit the disc or joint there."""
    contacts = np.zeros(labels.shape, bool)
    if labels.any():
        cropped = labels[box := compute_bounding_box(labels > 0)]
        contacts[box] = (cropped > 0) & (
            ndimage.maximum_filter(cropped, 3) > ndimage.minimum_filter(np.where(cropped > 0, cropped, 255), 3)
        )
    return contacts


def _draw_canal(
    tissue: Array,
    labels: Array,
    levels: list[int],
    bodies: list[Array],
    occupied: Array,
    flava: Array,
    rng: np.random.Generator,
) -> None:
    """Write the dural sac into `tissue`: a tube through the point of maximum clearance between each body and arch.

    The cervical sac fills the canal, since the edge of the fluid is often the only sign of a lamina on MR.
    """
    distance_mm = ndimage.distance_transform_edt(~occupied[::2, ::2, ::2], 2)
    centres = np.array([np.argwhere(body).mean(axis=0) for body in bodies])
    control_points = []
    for level, body, centre, axis in zip(levels, bodies, centres, np.gradient(centres, axis=0), strict=True):
        arch = np.argwhere((labels == level) & ~body)
        if len(arch) < 300:
            continue
        posterior = arch.mean(axis=0) - centre
        posterior -= axis * (posterior @ axis) / (axis @ axis)
        ray = centre + np.arange(45)[:, None] * posterior / np.linalg.norm(posterior)
        clearance_mm = ndimage.map_coordinates(distance_mm, ray.T / 2, order=1)
        wall_index = int(np.argmax(clearance_mm > 1))
        centre_index = wall_index + int(clearance_mm[wall_index : wall_index + 9].argmax())
        control_points.append([*ray[centre_index], np.clip(clearance_mm[centre_index], 5.5, 8.5), level])
    points = np.array(sorted(control_points))
    below, above = 2 * points[0] - points[1], 2 * points[-1] - points[-2]
    z_indices = np.arange(len(labels))
    y0, x0, radius, slice_levels = (
        ndimage.gaussian_filter1d(np.interp(z_indices, column[0], column[1]), 4)[:, None, None]
        for column in (np.vstack([below, points, above]).T[[0, k]] for k in range(1, 5))
    )
    y, x = np.ogrid[: labels.shape[1], : labels.shape[2]]
    width, size = (np.interp(slice_levels, list(SAC_SHAPES), column) for column in np.transpose([*SAC_SHAPES.values()]))
    relative_radius = np.hypot((y - y0).astype(np.float32), ((x - x0) / width).astype(np.float32)) / radius.astype(
        np.float32
    )
    relative_radius[z_indices < below[0]] = np.inf
    sac = (relative_radius < size) & ~ndimage.binary_dilation(occupied | (flava & (relative_radius > 1)))
    roots = (sample_smooth_noise(labels.shape, (40, 2, 2), rng) > 0.5) & (y > y0 - 2)
    tissue[sac] = Tissue.FLUID
    tissue[sac & np.where(slice_levels < CORD_END_LEVEL, relative_radius < 0.55, roots)] = Tissue.CORD
