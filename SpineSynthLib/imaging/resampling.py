"""Resampling of volumes and label maps between grids.

VTK and SciPy are imported on first use, because synthesis starts before they are loaded; see `background_imports`.
"""

import numpy as np
import SimpleITK as sitk

from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.volume import EMPTY_BOX, Array, Box, Grid, Volume, expand_box

FWHM_PER_SIGMA = 2.355
BLUR_RADIUS_SIGMAS = 2.5
LABEL_SLAB_VOXELS = 2**22
BORDER_VOXELS = 0.6
"""Slightly more than the half voxel from the outermost voxel centre to its face, to allow for rounding errors."""
FACE_TOLERANCE_VOXELS = 1e-6
"""A voxel centre on a scan's first face is inside the scan, and one on its last face is outside, as in ITK."""


def make_working_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Return the isotropic, LPS-aligned grid that covers `grid` and has the same centre.

    The result depends only on the extent of `grid`, so it is the same for every axis order of a scan.
    """
    corners = grid.get_corners_lps()
    minimum_lps, maximum_lps = corners.min(axis=0), corners.max(axis=0)
    size_xyz = np.maximum(np.ceil((maximum_lps - minimum_lps) / spacing_mm - 0.01), 1).astype(int)
    matrix = np.diag([spacing_mm, spacing_mm, spacing_mm, 1.0])
    matrix[:3, 3] = (minimum_lps + maximum_lps - (size_xyz - 1) * spacing_mm) / 2
    return Grid(tuple(size_xyz[::-1].tolist()), matrix)


def resample_volume(
    volume: Volume, grid: Grid, interpolator: int = sitk.sitkLinear, outside: float | None = None
) -> Volume:
    """Resample `volume` onto `grid`, keeping its dtype. The array is shared if the grids are equal.

    `interpolator` is a SimpleITK constant. Voxels outside `volume` get the value `outside`, or the value of the
    nearest voxel if `outside` is None.
    """
    if _has_grid(volume, grid):
        is_identical = volume.sform is None and np.array_equal(volume.ijk_to_lps, grid.ijk_to_lps)
        return volume if is_identical else Volume(volume.array, grid.ijk_to_lps)
    to_source = np.linalg.solve(volume.ijk_to_lps, grid.ijk_to_lps)
    # Both images have identity geometry and the transform maps index to index, which supports shear.
    image = sitk.Resample(
        sitk.GetImageFromArray(volume.array),
        size=grid.shape_zyx[::-1],
        transform=sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist()),
        interpolator=interpolator,
        defaultPixelValue=outside or 0,
        useNearestNeighborExtrapolator=outside is None,
    )
    return Volume(sitk.GetArrayFromImage(image), grid.ijk_to_lps)


def reslice_volume(volume: Volume, grid: Grid, outside: float = 0) -> Array:
    """Interpolate `volume` linearly on `grid` and return a float32 array, with `outside` beyond its extent.

    Unlike `resample_volume`, this does not copy a contiguous float32 source, so it suits filling a large grid one
    slab at a time.
    """
    from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
    from vtkmodules.vtkCommonDataModel import vtkImageData
    from vtkmodules.vtkCommonMath import vtkMatrix4x4
    from vtkmodules.vtkImagingCore import vtkImageReslice

    # Both images have identity geometry and the matrix maps index to index, which supports shear. Rounding lets
    # VTK detect parallel axes and use its fast path.
    to_source = np.linalg.solve(volume.ijk_to_lps, grid.ijk_to_lps).round(9)
    image, matrix, reslicer = vtkImageData(), vtkMatrix4x4(), vtkImageReslice()
    image.SetDimensions(*volume.array.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(volume.array.astype(np.float32, copy=False).ravel()))
    matrix.DeepCopy(to_source.ravel().tolist())
    reslicer.SetInputData(image)
    reslicer.SetResliceAxes(matrix)
    reslicer.SetOutputOrigin(0, 0, 0)
    reslicer.SetOutputSpacing(1, 1, 1)
    reslicer.SetOutputExtent([end for size in grid.shape_zyx[::-1] for end in (0, size - 1)])
    reslicer.SetInterpolationModeToLinear()
    reslicer.SetBorderThickness(BORDER_VOXELS)
    reslicer.SetBackgroundLevel(outside)
    reslicer.Update()
    return vtk_to_numpy(reslicer.GetOutput().GetPointData().GetScalars()).reshape(grid.shape_zyx)


def _has_grid(volume: Volume, grid: Grid) -> bool:
    to_source = np.linalg.solve(volume.ijk_to_lps, grid.ijk_to_lps)
    return grid.shape_zyx == volume.grid.shape_zyx and np.allclose(to_source, np.eye(4), atol=1e-5)


def resample_labels(labels: Volume, grid: Grid, occupancy: Volume | None = None) -> Volume:
    """Resample `labels` onto `grid`: each voxel gets the label with the largest linear interpolation weight.

    This gives smoother boundaries than nearest-neighbour interpolation. It is implemented here, and not with
    SimpleITK's label interpolators, so that each label is interpolated only within its bounding box: most of a
    spine's label map is background.

    `occupancy` locates the outline between voxels: the foreground is then where its interpolation exceeds 0.5. It must
    exceed 0.5 exactly at the foreground voxels of `labels`, and cover these with a margin of one voxel.
    """
    from scipy import ndimage

    grid = Grid(grid.shape_zyx, grid.ijk_to_lps)
    if not (box := labels.find_nonzero_box(1)):
        return SparseVolume(labels.crop(EMPTY_BOX).array.copy(), EMPTY_BOX, grid)
    if _has_grid(labels, grid):
        return SparseVolume(labels.crop(box).array.copy(), box, grid)
    labels = labels.crop(box)
    region_box = grid.get_covering_box(labels.grid.get_corners_lps())
    region_grid = grid.crop(region_box)
    region = Volume(np.zeros(region_grid.shape_zyx, labels.dtype), region_grid.ijk_to_lps)
    label_crops = {
        label: labels.crop(expand_box(box))
        for label, box in enumerate(ndimage.find_objects(labels.array), start=1)
        if box is not None
    }
    if region.array.size:
        for box in region.grid.split_into_slabs(LABEL_SLAB_VOXELS):
            _fill_labels(label_crops, region.crop(box), occupancy)
    return SparseVolume(region.array, region_box, grid)


def _fill_labels(label_crops: dict[int, Volume], region: Volume, occupancy: Volume | None) -> None:
    """Write to the zeroed `region` the label with the largest weight. Each of `label_crops` contains its label."""
    max_weight, total_weight = np.zeros((2, *region.array.shape), np.float32)
    for label, cropped in label_crops.items():
        box = region.grid.get_covering_box(cropped.grid.get_corners_lps())
        if (target := region.crop(box)).array.size:
            weight = reslice_volume(cropped.with_array(cropped.array == label), target.grid)
            target.array[weight > max_weight[box]] = label
            np.maximum(max_weight[box], weight, out=max_weight[box])
            if not occupancy:
                total_weight[box] += weight
    if occupancy:
        region.array[reslice_volume(occupancy, region.grid) <= 0.5] = 0
    else:
        background_weight = np.subtract(1, total_weight, out=total_weight)
        region.array[background_weight > max_weight] = 0


def compute_field_of_view(scan: Grid, grid: Grid) -> Array:
    """Return a boolean array that marks the voxels of `grid` inside the extent of `scan`."""
    # The extent is convex, so it covers one interval of each row. Finding its ends is much faster than resampling.
    z, y, x = np.ogrid[tuple(map(slice, grid.shape_zyx))]
    start, stop = np.zeros(1), np.full(1, x.size)
    to_scan = np.linalg.solve(scan.ijk_to_lps, grid.ijk_to_lps).round(12)
    for (x_step, y_step, z_step, origin), size in zip(to_scan[:3], scan.shape_zyx[::-1], strict=True):
        faces = np.subtract.outer([-0.5, size - 0.5], y_step * y + z_step * z + origin + FACE_TOLERANCE_VOXELS)
        crossings = faces / (x_step or FACE_TOLERANCE_VOXELS**2)
        start, stop = np.maximum(start, crossings.min(axis=0)), np.minimum(stop, crossings.max(axis=0))
    columns, start, stop = (np.ceil(values.clip(0, x.size)).astype(np.int32) for values in (x, start, stop))
    is_inside = columns >= start
    is_inside &= columns < stop
    return is_inside


def compute_scanned_mask(scan: Volume, grid: Grid) -> Array:
    """Return a boolean array that marks the voxels of `grid` where `scan` is finite. Stitched scans contain NaN."""
    source = scan.crop(find_blur_source_box(scan.grid, grid))
    if source.dtype.kind != "f" or (is_finite := np.isfinite(source.array)).all():
        return compute_field_of_view(scan.grid, grid)
    finite_mask = source.with_array(is_finite.view(np.uint8))
    return resample_volume(finite_mask, grid, sitk.sitkNearestNeighbor, outside=0).array.view(bool)


def resample_to_working_grid(volume: Volume, spacing_mm: float) -> Volume:
    """Resample `volume` as float32 onto its working grid with spacing `spacing_mm`, without aliasing."""
    return resample_with_blur(
        volume.with_array(volume.array.astype(np.float32)), make_working_grid(volume.grid, spacing_mm)
    )


def resample_with_blur(volume: Volume, grid: Grid) -> Volume:
    """Resample a floating-point `volume` onto the isotropic `grid`.

    Axes with a much finer spacing are blurred first, to prevent aliasing. The blur overwrites `volume.array`.
    """
    sigma = _compute_blur_sigma(volume.grid, grid)
    for axis in np.flatnonzero(sigma):
        for plane in np.moveaxis(volume.array, 1 if axis == 0 else 0, 0):
            _blur_rows(plane.T if axis == 2 else plane, sigma[axis])
    return resample_volume(volume, grid)


def find_blur_source_box(source: Grid, grid: Grid) -> Box:
    """Return the non-empty box of `source` that determines the result of `resample_with_blur` on `grid`."""
    indices = source.to_index(grid.get_corners_lps()).clip(0, np.subtract(source.shape_zyx, 1))
    margins = np.ceil(BLUR_RADIUS_SIGMAS * _compute_blur_sigma(source, grid))
    starts, stops = np.floor(indices.min(axis=0)) - margins, np.ceil(indices.max(axis=0)) + margins + 1
    return tuple(slice(max(int(start), 0), int(stop)) for start, stop in zip(starts, stops, strict=True))


def _compute_blur_sigma(source: Grid, grid: Grid) -> Array:
    """Return the anti-aliasing sigma, in voxels along each axis of `source`, for the isotropic `grid`."""
    ratio = grid.spacing_zyx_mm[0] / source.spacing_zyx_mm
    return np.where(ratio > 1.3, np.sqrt(np.abs(ratio**2 - 1)) / FWHM_PER_SIGMA, 0)


def _blur_rows(plane: Array, sigma: float) -> None:
    """Apply a Gaussian of `sigma` voxels along axis 0 of the 2D array `plane`, in place.

    This equals `scipy.ndimage.gaussian_filter1d` up to float32 rounding, but is about twice as fast, because a plane
    stays in the CPU cache.
    """
    radius = int(BLUR_RADIUS_SIGMAS * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights = (weights / weights.sum()).astype(plane.dtype)
    padded = np.pad(plane, ((radius, radius), (0, 0)), "edge")
    plane *= weights[radius]
    for offset in range(1, radius + 1):
        plane += weights[radius + offset] * (
            padded[radius - offset :][: len(plane)] + padded[radius + offset :][: len(plane)]
        )
