"""Digitally reconstructed radiographs: parallel projections of the synthetic CT, or of a label map."""

from collections.abc import Mapping
from itertools import product

import numpy as np
from PIL import Image
from scipy import ndimage
from vtkmodules.vtkCommonDataModel import vtkPolyData

from SpineSynthLib.anatomy.morphometry.patient_frame import make_patient_axes
from SpineSynthLib.imaging.volume import AIR_HU, WHOLE_BOX, Array, Grid, Volume
from SpineSynthLib.reporting.figures import compute_view_bounds
from SpineSynthLib.reporting.projection import (
    ANTERIOR_VIEW,
    LEFT_VIEW,
    ParallelProjection,
    ProjectedImage,
)

MAX_SIZE_PX = 1400
MARGIN_LPS_MM, MIN_EXTENT_LPS_MM = (30, 30, 20), (190, 190, 150)
DEPTH_MARGIN_MM = 10
"""The rays pass through the bounding box of the spine with this margin, which excludes the arms and the pelvis."""
BONE_THRESHOLD_HU = 60
SOFT_TISSUE_WEIGHT = 0.14
"""The brightness of soft tissue, relative to the brightest bone."""
CORTEX_HU, MARROW_HU = 650, 220
EDGE_ENHANCEMENT_WEIGHT, EDGE_ENHANCEMENT_SIGMA_VOXELS = 0.9, 3
WHITE_PERCENTILE, WHITE_EXPOSURE = 99.5, 1.9


def project_radiographs(
    ct: Volume, scanned: Volume | None, surfaces: Mapping[int, vtkPolyData], roll_deg: float = 0
) -> tuple[ProjectedImage, ProjectedImage]:
    """Return the frontal and the lateral radiograph, as greyscale images at one scale.

    Args:
        ct: Values in HU, on a grid whose axes are along LPS.
        scanned: The mask of the field of view on the same grid. None means the whole grid.
        surfaces: The surfaces of the vertebrae, which determine the extent.
        roll_deg: The roll of the patient, which the rays follow; see `ParallelProjection`.
    """
    bounds = compute_view_bounds(surfaces, MARGIN_LPS_MM, MIN_EXTENT_LPS_MM, roll_deg)
    depth_bounds = np.array(compute_view_bounds(surfaces, (DEPTH_MARGIN_MM,) * 3, (0, 0, 0), roll_deg))
    images = []
    for title, rightward, ray_axis in (("Frontal", ANTERIOR_VIEW, 1), ("Lateral", LEFT_VIEW, 2)):
        view = ParallelProjection.from_box(*bounds, rightward, roll_deg, MAX_SIZE_PX)
        limits = np.array(bounds)
        limits[:, 2 - ray_axis] = depth_bounds[:, 2 - ray_axis]
        box = ct.grid.get_covering_box(np.array(list(product(*limits.T))) @ make_patient_axes(roll_deg).T)
        region = ct.crop(box)
        # Shear-warp projection: each plane along the rays is shifted by whole voxels, and the view scales the sum.
        column_axis = rightward.index(1)
        slope = view.x_axis[1 - column_axis] / view.x_axis[column_axis]
        shifts = np.rint(slope * np.arange(region.array.shape[ray_axis])).astype(int)
        brightness = _compute_brightness(
            region, scanned.crop(box).array if scanned else None, ray_axis, shifts - shifts.min()
        )
        matrix = region.ijk_to_lps.copy()
        matrix[:, 3] += shifts.min() * matrix[:, column_axis]
        pixels = view.resample_plane((255 * brightness).astype(np.uint8), Grid(region.array.shape, matrix))
        images.append(ProjectedImage(title, Image.fromarray(pixels), view))
    return images[0], images[1]


def make_nominal_ct(labels: Volume) -> Volume:
    """Return `CORTEX_HU` in the outermost voxels of `labels`, `MARROW_HU` inside them and air elsewhere."""
    cropped = labels.crop(labels.find_nonzero_box(1) or WHOLE_BOX)
    padded = np.pad(cropped.array, 1, "edge")
    is_interior = cropped.array > 0
    for axis in range(3):
        for shift in (-1, 1):
            is_interior &= np.roll(padded, shift, axis)[1:-1, 1:-1, 1:-1] == cropped.array
    tissue_indices = (cropped.array > 0).view(np.uint8) + is_interior
    return cropped.with_array(np.array([AIR_HU, CORTEX_HU, MARROW_HU], np.float32)[tissue_indices])


def _compute_brightness(ct: Volume, scanned: Array | None, ray_axis: int, shifts: Array) -> Array:
    """Project `ct` along the array axis `ray_axis` as `_sum_rays` does, and return brightness values from 0 to 1.

    Bone is integrated along each ray. Soft tissue is averaged over the scanned part, so that an oblique field of view
    adds no gradient.
    """
    total_sums, tissue_sums, voxel_counts = [], [], []
    for box in ct.grid.split_into_slabs():
        slab_hu = ct.array[box].astype(np.float32, copy=False)
        is_scanned = np.ones(slab_hu.shape, bool) if scanned is None else scanned[box]
        density = (slab_hu - np.float32(AIR_HU)) * is_scanned
        total_sums.append(_sum_rays(density, ray_axis, shifts))
        tissue_sums.append(_sum_rays(np.minimum(density, np.float32(BONE_THRESHOLD_HU - AIR_HU)), ray_axis, shifts))
        voxel_counts.append(_sum_rays(is_scanned, ray_axis, shifts))
    total_sum, tissue_sum, voxel_count = map(np.concatenate, (total_sums, tissue_sums, voxel_counts))
    bone, tissue = (total_sum - tissue_sum).clip(0), tissue_sum / -AIR_HU / voxel_count.clip(1)

    bone /= max(np.percentile(bone, WHITE_PERCENTILE), bone.max() / 4, 1)
    bone += EDGE_ENHANCEMENT_WEIGHT * (bone - ndimage.gaussian_filter(bone, EDGE_ENHANCEMENT_SIGMA_VOXELS))
    attenuation = (bone + SOFT_TISSUE_WEIGHT * tissue).clip(0)
    return 1 - np.exp(-WHITE_EXPOSURE * attenuation)


def _sum_rays(values: Array, ray_axis: int, shifts: Array) -> Array:
    """Sum the planes of `values` along `ray_axis`, each offset by its entry of the monotonic `shifts` in columns."""
    planes = np.moveaxis(values, ray_axis, 1)
    column_count = planes.shape[2]
    sums = np.zeros((len(planes), column_count + shifts.max()), np.float32)
    for shift, start, count in zip(*np.unique(shifts, return_index=True, return_counts=True), strict=True):
        sums[:, shift : shift + column_count] += np.einsum(
            "zrc->zc", planes[:, start : start + count], dtype=np.float32
        )
    return sums
