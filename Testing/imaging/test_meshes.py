import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOGeometry import vtkSTLReader

from SpineSynthLib.imaging.meshes import extract_label_surface, get_points_and_faces, make_polydata, write_stl
from SpineSynthLib.imaging.volume import Volume
from Testing.helpers import matrix_strategy


def make_ball_labels(ijk_to_lps, centre=(14, 15, 16)):
    offsets = np.moveaxis(np.indices((30, 30, 30)), 0, -1) - centre
    return Volume((np.linalg.norm(offsets, axis=-1) < 11).astype(np.uint8) * 7, ijk_to_lps)


def is_closed(faces):
    """Return whether each edge occurs exactly once in each direction."""
    edges = [tuple(edge) for edge in np.stack([faces, np.roll(faces, 1, axis=1)], -1).reshape(-1, 2).tolist()]
    return len(set(edges)) == len(edges) and set(edges) == {(end, start) for start, end in edges}


@given(matrix_strategy())
def test_ball_surface_has_expected_centre_volume_and_orientation(ijk_to_lps):
    labels = make_ball_labels(ijk_to_lps)
    points, faces = get_points_and_faces(extract_label_surface(labels, 7))
    centre = labels.grid.to_lps(np.array([14, 15, 16]))
    assert points.mean(axis=0) == pytest.approx(centre, abs=0.05)
    signed_volume = np.linalg.det((points - centre)[faces]).sum() / 6
    assert signed_volume == pytest.approx(np.count_nonzero(labels.array) * labels.grid.voxel_mm3, rel=0.02)


def test_surface_smoothing_reduces_voxel_staircase():
    points, _ = get_points_and_faces(extract_label_surface(make_ball_labels(np.eye(4)), 7))
    assert np.linalg.norm(points - (16, 15, 14), axis=1).std() < 0.125  # Half that of the unsmoothed surface.


@given(st.integers(0, 99))
def test_surface_of_random_mask_is_closed(seed):
    labels = Volume((np.random.default_rng(seed).random((6, 7, 8)) < 0.5).astype(np.uint8), np.eye(4))
    assert is_closed(get_points_and_faces(extract_label_surface(labels, 1))[1])


def test_stl_of_truncated_label_is_closed_and_declares_lps(tmp_path):
    surface = extract_label_surface(make_ball_labels(np.eye(4), centre=(3, 15, 16)), 7)
    write_stl(surface, path := tmp_path / "ball.stl")
    reader = vtkSTLReader()
    reader.SetFileName(str(path))
    reader.Update()
    assert b"SPACE=LPS" in path.read_bytes()[:80]
    assert is_closed(get_points_and_faces(reader.GetOutput())[1])
    assert reader.GetOutput().GetBounds() == pytest.approx(surface.GetBounds())


@given(st.integers(0, 99), st.sampled_from([0.1, 0.5]))
def test_stl_is_manifold_after_merging_coincident_points(tmp_path_factory, seed, fraction):
    distant_ijk_to_lps = np.eye(4)
    distant_ijk_to_lps[:3, 3] = 900
    labels = Volume((np.random.default_rng(seed).random((6, 7, 8)) < fraction).astype(np.uint8), distant_ijk_to_lps)
    write_stl(surface := extract_label_surface(labels, 1), path := tmp_path_factory.mktemp("stl") / "noise.stl")
    reader = vtkSTLReader()
    reader.SetFileName(str(path))
    reader.Update()
    assert reader.GetOutput().GetNumberOfPoints() == surface.GetNumberOfPoints()
    assert is_closed(get_points_and_faces(reader.GetOutput())[1])


def test_make_polydata_copies_points_faces_and_normals():
    points, faces, normals = 2 * np.eye(3), np.array([[0, 2, 1]], np.int32), np.eye(3)
    surface = make_polydata(points, faces, normals)
    points[:] = normals[:] = faces[:] = 0
    actual_points, actual_faces = get_points_and_faces(surface)
    np.testing.assert_array_equal(actual_points, 2 * np.eye(3))
    np.testing.assert_array_equal(vtk_to_numpy(surface.GetPointData().GetNormals()), np.eye(3))
    assert actual_faces.tolist() == [[0, 2, 1]]
