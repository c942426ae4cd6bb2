import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkImagingGeneral import vtkImageMedian3D

from SpineSynthLib.anatomy.segmentation.thresholding import (
    apply_median_filter,
    compute_median_kernel,
    compute_otsu_threshold,
    threshold_bone,
)
from SpineSynthLib.imaging.volume import Volume
from Testing.helpers import make_matrix, triple_strategy


def test_otsu_threshold_minimises_within_class_variance_over_64_bins():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(40, 25, 6000), rng.normal(150, 30, 2000)])
    edges = np.linspace(values.min(), values.max(), 65)[1:-1]
    within_class_variances = [
        sum(group.var() * group.size for group in (values[values < edge], values[values >= edge])) for edge in edges
    ]
    assert compute_otsu_threshold(values.reshape(20, 20, 20)) == pytest.approx(
        edges[np.argmin(within_class_variances)], abs=0.1
    )


def test_threshold_bone_selects_bone_where_unwindowed_otsu_selects_body():
    ct = np.repeat([-1000.0, 30, 600], [500, 400, 100]).reshape(10, 10, 10)
    assert compute_otsu_threshold(ct) < -400
    np.testing.assert_array_equal(threshold_bone(Volume(ct, np.eye(4))).array, ct == 600)


def test_median_kernel_sizes_match_segment_editor():
    assert compute_median_kernel(3, np.array([0.5, 0.6, 0.75, 1, 1.5, 1.6, 4])) == [7, 5, 3, 3, 3, 1, 1]
    assert compute_median_kernel(0, np.array([1.0])) == [1]


@given(triple_strategy(0.5, 2), st.integers(0, 99))
def test_median_filter_matches_vtk_including_border_voxels(spacing_xyz, seed):
    mask = Volume(np.random.default_rng(seed).random((9, 10, 11)) < 0.5, make_matrix(spacing_xyz))
    image = vtkImageData()
    image.SetDimensions(11, 10, 9)
    image.GetPointData().SetScalars(numpy_to_vtk(mask.array.ravel().view(np.uint8)))
    vtk_filter = vtkImageMedian3D()
    vtk_filter.SetInputData(image)
    vtk_filter.SetKernelSize(*compute_median_kernel(3, mask.grid.spacing_zyx_mm)[::-1])
    vtk_filter.Update()
    expected = vtk_to_numpy(vtk_filter.GetOutput().GetPointData().GetScalars())
    np.testing.assert_array_equal(apply_median_filter(mask, 3).array.ravel(), expected)


@pytest.mark.parametrize("seed", range(5))
def test_compute_otsu_threshold_equals_itk_for_windowed_values(seed):
    values = np.random.default_rng(seed).normal(20 * seed, 70, (20, 20, 20)).clip(0, 200).astype(np.float32)
    otsu_filter = sitk.OtsuThresholdImageFilter()
    otsu_filter.SetNumberOfHistogramBins(64)
    otsu_filter.Execute(sitk.GetImageFromArray(values))
    assert compute_otsu_threshold(values) == pytest.approx(otsu_filter.GetThreshold(), abs=1e-3)
