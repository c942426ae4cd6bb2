from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkFiltersSources import vtkCubeSource, vtkSphereSource

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.meshes import extract_label_surface, get_points_and_faces
from SpineSynthLib.imaging.scans import read_scan
from SpineSynthLib.validation.icp import FitFlag, register, register_spine
from SpineSynthLib.validation.pose_search import compute_rotation_angle_deg
from Testing.helpers import triple_strategy


def sample_vertices(surface, count, rng):
    return rng.choice(get_points_and_faces(surface)[0], count, replace=False).astype(float)


def displace_clouds(clouds, rng, angle_deg=45):
    """Rotate each cloud about its centroid by `angle_deg`, then apply one random rigid transform to all."""
    frame, moved = Rotation.from_quat(rng.normal(size=4)), {}
    for label, points in clouds.items():
        axis, centre = rng.normal(size=3), points.mean(axis=0)
        rotation = Rotation.from_rotvec(angle_deg * axis / np.linalg.norm(axis), degrees=True)
        moved[label] = frame.apply(rotation.apply(points - centre) + centre) + np.array([300, -900, 40])
    return moved


def make_mesh(source, **settings):
    for name, value in settings.items():
        getattr(source, f"Set{name}")(value)
    source.Update()
    return source.GetOutput()


@given(st.integers(0, 999), st.sampled_from([17, 74]), triple_strategy(-180, 180), triple_strategy(-1000, 1000))
def test_register_recovers_exact_points_from_any_pose(surfaces, seed, count, angles, shift):
    surface = surfaces[20 + seed % 5]
    reference = sample_vertices(surface, count, np.random.default_rng(seed))
    moved = Rotation.from_euler("xyz", angles, degrees=True).apply(reference) + shift
    fit = register(moved, surface)
    assert np.linalg.norm(fit.points_lps - reference, axis=1).max() < 0.5
    assert moved @ fit.matrix[:3, :3].T + fit.matrix[:3, 3] == pytest.approx(fit.points_lps)
    assert fit.mean_mm < 0.1
    assert fit.flags == ()


@pytest.mark.parametrize("angle_deg", [45, 170])
def test_register_spine_recovers_individually_rotated_vertebrae(surfaces, angle_deg):
    rng = np.random.default_rng(1)
    reference = {label: sample_vertices(surface, 17, rng) for label, surface in surfaces.items()}
    fits = register_spine(displace_clouds(reference, rng, angle_deg), surfaces)
    assert list(fits) == [20, 21, 22, 23, 24]
    for label, fit in fits.items():
        assert np.abs(fit.points_lps - reference[label]).max() < 0.5


@pytest.mark.parametrize("count", [17, 74])
def test_register_spine_fits_boundary_voxels_of_real_vertebrae_within_half_a_millimetre(data, count):
    labels, rng = read_scan(data / "masks/verse_verse004_labels.nii.gz"), np.random.default_rng(2)
    reference, surfaces = {}, {}
    for label in (17, 19, 22, 24):
        box = ndimage.find_objects(labels.array)[label - 1]
        part = labels.crop(box)
        faces = np.argwhere(np.diff(np.pad(part.array == label, 1), axis=label % 3)) - 1.0
        faces[:, label % 3] += 0.5
        reference[label], surfaces[label] = (
            part.grid.to_lps(rng.choice(faces, count)),
            extract_label_surface(part, label),
        )
    fits = register_spine(displace_clouds(reference, rng), surfaces)
    assert list(fits) == [17, 19, 22, 24]
    for label, fit in fits.items():
        assert fit.mean_mm < 0.5
        assert np.linalg.norm(fit.points_lps - reference[label], axis=1).mean() < 1.5


def test_register_spine_keeps_noisy_landmarks_near_consensus_rotation(surfaces):
    rng = np.random.default_rng(3)
    for _ in range(3):
        noisy = {
            label: sample_vertices(surface, 17, rng) + rng.normal(0, 1.5, (17, 3))
            for label, surface in surfaces.items()
        }
        fits = register_spine({label: points * (-1, -1, 1) for label, points in noisy.items()}, surfaces)
        assert list(fits) == [20, 21, 22, 23, 24]
        assert all(compute_rotation_angle_deg(fit.matrix[:3, :3], np.diag([-1, -1, 1])) < 45 for fit in fits.values())


@pytest.mark.parametrize("vertex_range", [slice(None, 1500), slice(-2500, None)])
def test_register_recovers_landmarks_clustered_on_body_or_arch(surfaces, vertex_range):
    rng = np.random.default_rng(8)
    for surface in surfaces.values():
        vertices = get_points_and_faces(surface)[0]
        reference = np.vstack(
            [rng.choice(vertices[vertices[:, 1].argsort()[vertex_range]], 13), sample_vertices(surface, 4, rng)]
        )
        assert np.abs(register(displace_clouds({0: reference}, rng)[0], surface).points_lps - reference).max() < 0.5


def test_register_spine_does_not_invert_vertebra_with_one_outlier(surfaces):
    rng = np.random.default_rng(7)
    points = {label: sample_vertices(surface, 17, rng) + 30 * np.eye(17, 1) for label, surface in surfaces.items()}
    fits = register_spine(points, surfaces)
    assert list(fits) == [20, 21, 22, 23, 24]
    assert max(fit.rotation_deg for fit in fits.values()) < 35


def test_register_measures_distance_to_faces_and_does_not_scale():
    """Each point lies 2 mm outside a face of a box, far from any vertex; a scaled fit would give 0 mm."""
    half_size_mm = np.array([10, 20, 35])
    signs = np.array(list(product((-1, 1), repeat=3)))
    points = np.concatenate(
        [signs * np.where(np.arange(3) == axis, half_size_mm + 2, half_size_mm / 2) for axis in range(3)]
    )
    fit = register(points, make_mesh(vtkCubeSource(), XLength=20, YLength=40, ZLength=70))
    assert fit.before_mm == pytest.approx(2)
    assert np.sqrt(np.mean(fit.after_mm**2)) > 1.5
    assert np.linalg.svd(fit.matrix[:3, :3])[1] == pytest.approx(1)
    assert np.linalg.det(fit.matrix) == pytest.approx(1)


def test_fit_reports_rotation_angle_and_centroid_shift(surfaces):
    reference = sample_vertices(surfaces[22], 74, np.random.default_rng(4))
    centre = reference.mean(axis=0)
    fit = register(
        Rotation.from_euler("y", 30, degrees=True).apply(reference - centre) + centre + (3, 4, 0), surfaces[22]
    )
    assert (fit.rotation_deg, fit.shift_mm) == pytest.approx((30, 5), abs=0.1)


def test_register_flags_sparse_misscaled_and_ambiguous_points(surfaces):
    points = sample_vertices(surfaces[22], 30, np.random.default_rng(5))
    sphere = make_mesh(vtkSphereSource(), Radius=20, ThetaResolution=60, PhiResolution=60)
    for cloud, surface, flag in (
        (points[:1], surfaces[22], FitFlag.TOO_FEW_POINTS),
        (points[:3], surfaces[22], FitFlag.TOO_FEW_POINTS),
        (np.tile(points[:4], (5, 1)), surfaces[22], FitFlag.TOO_FEW_POINTS),
        (points / 10, surfaces[22], FitFlag.WRONG_SIZE),
        (points * 10, surfaces[22], FitFlag.WRONG_SIZE),
        (sample_vertices(sphere, 40, np.random.default_rng(6)), sphere, FitFlag.AMBIGUOUS),
    ):
        assert register(cloud, surface).flags[0] == flag


def test_register_raises_input_error_for_nan_points_or_empty_surface(surfaces):
    with pytest.raises(InputError, match="finite"):
        register(np.array([[0, 1, np.nan]]), surfaces[22])
    with pytest.raises(InputError, match="empty"):
        register(np.zeros((17, 3)), vtkPolyData())
