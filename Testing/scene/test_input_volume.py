"""Reading volume nodes as they are displayed."""

import numpy as np
import pytest
import slicer
import vtk
from hypothesis import HealthCheck, given, settings

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.scene.input_volume import read_displayed_volume
from SpineSynthLib.scene.worker.coroutines import run_to_completion
from Testing.helpers import compute_centroid, get_voxel_positions, make_matrix, make_noise_volume, matrix_strategy
from Testing.scene.helpers import (
    add_volume,
    make_linear_transform,
    set_parent_transform,
    to_ras,
    transform_point_to_world,
)

pytestmark = [pytest.mark.slicer, pytest.mark.usefixtures("logic")]


def add_marker_volume(ijk_to_lps, centre_zyx=(9, 22, 12)):
    """Return a volume node with one Gaussian marker, and the marker's position in RAS."""
    offsets = np.moveaxis(np.indices((24, 32, 36)), 0, -1) - centre_zyx
    volume = Volume(np.exp(-(offsets**2).sum(axis=-1) / 4).astype(np.float32), ijk_to_lps)
    return add_volume(volume, "Marked"), to_ras(volume.grid.to_lps(np.array(centre_zyx)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(matrix_strategy(), matrix_strategy(), matrix_strategy())
def test_read_displayed_volume_applies_nested_linear_transforms(ijk_to_lps, inner_matrix, outer_matrix):
    node, marker_ras = add_marker_volume(ijk_to_lps)
    set_parent_transform(
        set_parent_transform(node, make_linear_transform(inner_matrix)), make_linear_transform(outer_matrix)
    )
    displayed = run_to_completion(read_displayed_volume(node))
    assert to_ras(compute_centroid(displayed)) == pytest.approx(transform_point_to_world(node, marker_ras), abs=0.01)


def test_read_displayed_volume_applies_nonlinear_transform():
    node, marker_ras = add_marker_volume(make_matrix((1, 1.2, 2), (10, 0, 80), (5, -60, 100)))
    source_points, target_points = vtk.vtkPoints(), vtk.vtkPoints()
    for offset in 40 * (2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1):
        source_points.InsertNextPoint(marker_ras + offset)
        target_points.InsertNextPoint(marker_ras + offset)
    source_points.InsertNextPoint(marker_ras)
    target_points.InsertNextPoint(marker_ras + np.array([6, -4, 3]))
    warp = vtk.vtkThinPlateSplineTransform()
    warp.SetBasisToR()
    warp.SetSourceLandmarks(source_points)
    warp.SetTargetLandmarks(target_points)
    warp_node = set_parent_transform(node, warp)
    set_parent_transform(warp_node, make_linear_transform(make_matrix(angles_deg=(0, 40, 0), origin=(70, 0, 0))))
    displayed = run_to_completion(read_displayed_volume(node))
    assert to_ras(compute_centroid(displayed)) == pytest.approx(transform_point_to_world(node, marker_ras), abs=0.8)
    assert displayed.grid.spacing_zyx_mm == pytest.approx([2, 1.2, 1], rel=0.15)


def test_read_displayed_volume_crops_to_region_and_rejects_region_outside_scan():
    volume = make_noise_volume((40, 50, 60), make_matrix((1, 1, 2), origin=(10, 20, 30)))
    region = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsROINode")
    region.SetCenter(-40, -45, 70)
    region.SetSize(20, 10, 24)
    cropped = run_to_completion(read_displayed_volume(add_volume(volume, "Scan"), region))
    positions_lps = get_voxel_positions(cropped.grid).reshape(-1, 3)
    assert positions_lps.min(axis=0) == pytest.approx([30, 40, 58], abs=2)
    assert positions_lps.max(axis=0) == pytest.approx([50, 50, 82], abs=2)
    assert cropped.array[0, 0, 0] == volume.array[tuple(volume.grid.to_index(positions_lps[0]).round().astype(int))]
    region.SetCenter(400, 0, 0)
    with pytest.raises(InputError, match="outside the scan"):
        run_to_completion(read_displayed_volume(add_volume(volume, "Scan"), region))


def test_read_displayed_volume_accepts_greyscale_rgb_and_rejects_colour():
    grey = make_noise_volume().array.astype(np.uint8)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLVectorVolumeNode")
    slicer.util.updateVolumeFromArray(node, np.stack([grey] * 3, axis=-1))
    assert np.array_equal(run_to_completion(read_displayed_volume(node)).array, grey)
    slicer.util.updateVolumeFromArray(node, np.stack([grey, grey, grey // 2], axis=-1))
    with pytest.raises(InputError, match="3 different channels"):
        run_to_completion(read_displayed_volume(node))


def test_read_displayed_volume_raises_input_error_for_empty_or_single_slice_volume():
    with pytest.raises(InputError, match="empty"):
        run_to_completion(read_displayed_volume(slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode")))
    with pytest.raises(InputError, match="slices"):
        run_to_completion(read_displayed_volume(add_volume(make_noise_volume((1, 40, 40)), "Slice")))
