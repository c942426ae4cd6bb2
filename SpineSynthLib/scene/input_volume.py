"""Read a volume node as it is displayed: with its parent transform applied, and cropped to a region."""

from itertools import product

import numpy as np
import slicer
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4
from vtkmodules.vtkCommonTransforms import vtkGeneralTransform
from vtkmodules.vtkImagingCore import vtkImageReslice

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.input_checks import check_grid
from SpineSynthLib.imaging.volume import RAS_TO_LPS, Array, Grid, Volume
from SpineSynthLib.scene.mrml_utils import (
    Node,
    fill_image,
    flip_lps_ras,
    get_image_grid,
    get_transform_to_world,
    get_voxel_array,
    to_ras_matrix,
)
from SpineSynthLib.scene.worker.coroutines import Steps

SAMPLE_POINTS_PER_AXIS = 9
VOXELS_PER_STEP = 20_000


def read_displayed_volume(node: Node, region: Node | None = None) -> Steps[Volume]:
    """Return the volume of `node` in world coordinates, cropped to the markups ROI `region`.

    A linear parent transform changes only the matrix. A non-linear one is applied by resampling.
    """
    image = node.GetImageData()
    if not image or not image.GetPointData().GetScalars():
        raise InputError("The volume is empty: load the scan again.")
    grid = get_image_grid(image, node.GetIJKToRASMatrix)
    check_grid(grid)
    volume = Volume(_get_scalar_array(image), grid.ijk_to_lps)
    parent_transform = node.GetParentTransformNode()
    if parent_transform and parent_transform.IsTransformToWorldLinear():
        to_world_ras = vtkMatrix4x4()
        parent_transform.GetMatrixTransformToWorld(to_world_ras)
        to_world_lps = RAS_TO_LPS @ slicer.util.arrayFromVTKMatrix(to_world_ras) @ RAS_TO_LPS
        volume = Volume(volume.array, to_world_lps @ grid.ijk_to_lps)
    elif parent_transform:
        is_label_map = node.IsA("vtkMRMLLabelMapVolumeNode")
        volume = yield from _warp_volume(volume, get_transform_to_world(node), is_label_map)
    return _crop_to_region(volume, region) if region else volume


def get_user_transform(node: Node) -> Node | None:
    """Return the parent transform of `node`, skipping the acquisition transform, which is part of the scan.

    Slicer's DICOM loader adds that grid transform to put each slice at the position given by its header.
    """
    parent = node.GetParentTransformNode()
    if parent and parent.IsA("vtkMRMLGridTransformNode") and " acquisition transform" in (parent.GetName() or ""):
        return parent.GetParentTransformNode()
    return parent


def get_dicom_instance_uid(node: Node) -> str:
    """Return the SOP Instance UID of the first slice, or "" if `node` was not loaded from the DICOM database."""
    return (node.GetAttribute("DICOM.instanceUIDs") or "").partition(" ")[0]


def _get_scalar_array(image: vtkImageData) -> Array:
    """Return the zyx array of a scalar image, or of a greyscale image that is stored as RGB or RGBA."""
    channel_count = image.GetNumberOfScalarComponents()
    if channel_count == 1:
        return get_voxel_array(image)
    voxels = np.asarray(image.GetPointData().GetScalars()).reshape(*image.GetDimensions()[::-1], channel_count)
    subsample = voxels[::2, ::2, ::2]
    if channel_count not in (3, 4) or (subsample[..., 1:3] != subsample[..., :1]).any():
        raise InputError(f"The volume has {channel_count} different channels: select one with Vector to Scalar Volume.")
    return np.ascontiguousarray(voxels[..., 0])


def _crop_to_region(volume: Volume, region: Node) -> Volume:
    if not region.GetNumberOfControlPoints():
        raise InputError("The region has not been placed: drag it around the spine, or choose the whole scan.")
    region_to_ras = slicer.util.arrayFromVTKMatrix(region.GetObjectToWorldMatrix())
    corners = np.array(list(product(*[(-size_mm / 2, size_mm / 2) for size_mm in region.GetSize()])))
    corners_lps = flip_lps_ras(corners @ region_to_ras[:3, :3].T + region_to_ras[:3, 3])
    cropped = volume.crop(volume.grid.get_covering_box(corners_lps))
    if not cropped.array.size:
        raise InputError("The region lies outside the scan: drag it around the spine, or choose the whole scan.")
    return cropped.with_array(np.ascontiguousarray(cropped.array))


def _warp_volume(volume: Volume, transform: vtkGeneralTransform, is_label_map: bool) -> Steps[Volume]:
    """Resample `volume` through the RAS `transform`, yielding after about `VOXELS_PER_STEP` voxels."""
    grid = _fit_warped_grid(volume.grid, transform)
    check_grid(grid)
    output_to_input_ijk = vtkGeneralTransform()
    output_to_input_ijk.PostMultiply()
    output_to_input_ijk.Concatenate(to_ras_matrix(grid.ijk_to_lps))
    output_to_input_ijk.Concatenate(transform.GetInverse())
    output_to_input_ijk.Concatenate(np.linalg.inv(RAS_TO_LPS @ volume.ijk_to_lps).ravel().tolist())
    reslice = vtkImageReslice()
    reslice.SetInputData(fill_image(vtkImageData(), volume.array))
    reslice.SetResliceTransform(output_to_input_ijk)
    reslice.SetOutputOrigin(0, 0, 0)
    reslice.SetOutputSpacing(1, 1, 1)
    if not is_label_map:
        reslice.SetInterpolationModeToLinear()
        reslice.SetBackgroundLevel(float(np.nanmin(volume.array[::4, ::4, ::4])))
    depth, height, width = grid.shape_zyx
    warped = np.empty(grid.shape_zyx, volume.array.dtype)
    rows_per_step = max(VOXELS_PER_STEP // width, 1)
    for z, y in product(range(depth), range(0, height, rows_per_step)):
        reslice.SetOutputExtent(0, width - 1, y, min(y + rows_per_step, height) - 1, z, z)
        reslice.UpdateWholeExtent()
        warped[z, y : y + rows_per_step] = get_voxel_array(reslice.GetOutput())[0]
        yield None
    return Volume(warped, grid.ijk_to_lps)


def _fit_warped_grid(grid: Grid, transform: vtkGeneralTransform) -> Grid:
    """Return an orthogonal grid that covers `grid` after `transform`, with the axes of the least-squares affine fit."""
    axis_samples = [np.linspace(0, size - 1, SAMPLE_POINTS_PER_AXIS) for size in grid.shape_zyx]
    indices_zyx = np.array(list(product(*axis_samples)))
    points_ras = flip_lps_ras(grid.to_lps(indices_zyx))
    warped_lps = flip_lps_ras([transform.TransformDoublePoint(*point) for point in points_ras])
    homogeneous_ijk = np.column_stack([indices_zyx[:, ::-1], np.ones(len(indices_zyx))])
    ijk_to_lps = np.eye(4)
    ijk_to_lps[:3] = np.linalg.lstsq(homogeneous_ijk, warped_lps, rcond=None)[0].T
    spacing_mm = np.linalg.norm(ijk_to_lps[:3, :3], axis=0)
    left_vectors, _, right_vectors = np.linalg.svd(ijk_to_lps[:3, :3] / spacing_mm)
    ijk_to_lps[:3, :3] = left_vectors @ right_vectors * spacing_mm  # The nearest orthogonal directions.
    fitted_grid = Grid(grid.shape_zyx, ijk_to_lps.copy())
    warped_indices = fitted_grid.to_index(warped_lps).round()
    ijk_to_lps[:3, 3] = fitted_grid.to_lps(warped_indices.min(axis=0))
    return Grid(tuple((np.ptp(warped_indices, axis=0) + 1).astype(int).tolist()), ijk_to_lps)
