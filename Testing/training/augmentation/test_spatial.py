import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.training.augmentation.scoliosis import Scoliosis
from SpineSynthLib.training.augmentation.spatial import invert_warp, make_knots

LATTICE = make_knots((240, 120, 160), 36)


def map_to_curve(curve, straight_points):
    return invert_warp(curve.straighten, np.array(straight_points, float), LATTICE)


@pytest.mark.parametrize("cobb_deg", [-30, 0, 60, 100])
def test_scoliosis_has_cobb_angle_between_end_plates_of_end_vertebrae(cobb_deg):
    curve = Scoliosis(cobb_deg, rotation_deg=0.3 * cobb_deg, length_mm=180)
    tilts_deg = []
    for z in (-90, 90):
        right, left = map_to_curve(curve, [(z, 0, -15), (z, 0, 15)])
        tilts_deg.append(np.degrees(np.arctan2(right[0] - left[0], left[2] - right[2])))
    assert tilts_deg[1] - tilts_deg[0] == pytest.approx(cobb_deg, rel=0.04, abs=0.1)


@pytest.mark.parametrize("sign", [-1, 1])
def test_scoliosis_rotates_apex_towards_convex_side_and_not_end_vertebrae(sign):
    curve = Scoliosis(sign * 50, rotation_deg=sign * 20, length_mm=180)
    apex, apex_front, end, end_front = map_to_curve(curve, [(0, 0, 0), (0, -15, 0), (90, 0, 0), (90, -15, 0)])
    convex_side = np.sign(apex[2] - end[2])
    _, posterior_mm, left_mm = apex_front - apex
    assert np.degrees(np.arctan2(convex_side * left_mm, -posterior_mm)) == pytest.approx(20, abs=1)
    assert end_front - end == pytest.approx([0, -15, 0], abs=0.5)


def test_scoliosis_preserves_length_of_centreline_and_shortens_its_chord():
    curve = Scoliosis(80, rotation_deg=25, length_mm=180, phase=0.5, kyphosis_deg=30)
    centreline = map_to_curve(curve, [(z, 0, 0) for z in range(-90, 91, 10)])
    np.testing.assert_allclose(np.linalg.norm(np.diff(centreline, axis=0), axis=1), 10, rtol=0.03)
    assert np.linalg.norm(centreline[-1] - centreline[0]) < 170


@given(
    st.builds(
        Scoliosis,
        cobb_deg=st.floats(-100, 100),
        rotation_deg=st.floats(-45, 45),
        length_mm=st.floats(140, 230),
        phase=st.floats(0, 2 * np.pi),
        kyphosis_deg=st.floats(-40, 40),
    ),
    st.tuples(st.floats(-40, 40), st.floats(-20, 20), st.floats(-20, 20)),
)
def test_invert_warp_recovers_point_of_scoliosis(curve, point):
    points = np.array([point])
    assert map_to_curve(curve, curve.straighten(points)) == pytest.approx(points, abs=0.1)


def test_invert_warp_returns_nan_only_for_index_without_preimage():
    reachable, unreachable = invert_warp(lambda points: points.clip(-200, 200), np.eye(2, 3) * [50, 300, 0], LATTICE)
    assert reachable == pytest.approx([50, 0, 0], abs=0.1)
    assert np.isnan(unreachable).all()
