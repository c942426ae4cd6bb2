import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes
from SpineSynthLib.anatomy.morphometry.angle_intervals import (
    SHARED_ERROR_DEG,
    SampleVotes,
    compute_interval_half_width_deg,
    compute_sample_normals,
)
from SpineSynthLib.anatomy.morphometry.end_plates import fit_body
from SpineSynthLib.anatomy.morphometry.spinal_curves import AngleSpan
from SpineSynthLib.anatomy.morphometry.vertebra_geometry import (
    VertebraGeometry,
    compute_coronal_tilt_deg,
    compute_sagittal_slope_deg,
)
from SpineSynthLib.imaging.volume import Grid, Volume
from Testing.helpers import get_voxel_positions, make_matrix

GRID = Grid((56, 56, 56), make_matrix(origin=(-27.3, -27.6, -27.1)))
POINTS = get_voxel_positions(GRID)
ALL_SCANNED = Volume(np.ones(GRID.shape_zyx, bool), GRID.ijk_to_lps)
UPRIGHT_FRAME = LocalFrame(np.zeros(3), np.eye(3), 32)


def make_rotation(tilt_deg, slope_deg=0):
    return Rotation.from_euler("xy", (slope_deg, tilt_deg), degrees=True).as_matrix()


def make_cylinder_mask(axes, concavity_mm=0.0, wedge_deg=0.0):
    """Return an elliptic cylinder 40 mm wide, 30 mm deep and 24 mm high; `wedge_deg` lowers its anterior top."""
    x, y, z = np.moveaxis(POINTS @ axes, -1, 0)
    outline = (x / 20) ** 2 + (y / 15) ** 2
    half_height_mm = 12 - concavity_mm * (1 - outline)
    return ALL_SCANNED.with_array(
        (outline < 1) & (z > -half_height_mm) & (z < half_height_mm + y * np.tan(np.radians(wedge_deg)))
    )


@settings(max_examples=12)
@given(st.integers(-45, 45), st.integers(-25, 25), st.integers(-20, 20), st.sampled_from([0, 3]))
def test_fit_body_recovers_tilt_and_size_from_misaligned_frame(tilt, slope, frame_error_deg, concavity_mm):
    initial_frame = LocalFrame(np.array([2, -1, 2]), make_axes(make_rotation(tilt + frame_error_deg, slope)[:, 2]), 32)
    body = fit_body(make_cylinder_mask(make_rotation(tilt, slope), concavity_mm), ALL_SCANNED, initial_frame)
    for plate in (body.upper, body.lower):
        assert compute_coronal_tilt_deg(plate.normal) == pytest.approx(tilt, abs=1.2)
    assert (body.width_mm, body.depth_mm) == pytest.approx((40, 30), abs=2.5)


def test_fit_body_recovers_slope_and_wall_heights_of_wedge():
    body = fit_body(make_cylinder_mask(make_rotation(10), wedge_deg=15), ALL_SCANNED, UPRIGHT_FRAME)
    assert compute_sagittal_slope_deg(body.upper.normal) == pytest.approx(15, abs=1)
    assert VertebraGeometry(22, body, True, True, None).compute_wall_heights_mm() == pytest.approx((20, 28), abs=1)


def test_fit_body_ignores_osteophyte():
    mask = make_cylinder_mask(make_rotation(8))
    mask.array[np.linalg.norm(POINTS - (14, 0, 11), axis=-1) < 5.5] = True
    assert compute_coronal_tilt_deg(fit_body(mask, ALL_SCANNED, UPRIGHT_FRAME).upper.normal) == pytest.approx(
        8, abs=1.5
    )


def test_fit_body_omits_plate_outside_field_of_view():
    scanned = ALL_SCANNED.with_array(POINTS[..., 2] < 6)
    body = fit_body(
        scanned.with_array(make_cylinder_mask(make_rotation(15)).array & scanned.array), scanned, UPRIGHT_FRAME
    )
    assert body.upper is None
    assert compute_coronal_tilt_deg(body.lower.normal) == pytest.approx(15, abs=1)


def test_fit_body_returns_no_plates_for_sphere():
    body = fit_body(ALL_SCANNED.with_array(np.linalg.norm(POINTS, axis=-1) < 15), ALL_SCANNED, UPRIGHT_FRAME)
    assert (body.upper, body.lower) == (None, None)


def test_interval_half_width_follows_standard_deviation_of_sample_angles():
    tilts = np.array([6, 8, 10, 12, 14])
    bits = sum(
        make_cylinder_mask(make_rotation(tilt)).array.astype(np.uint32) << np.uint32(bit)
        for bit, tilt in enumerate(tilts)
    )
    votes, body = (
        SampleVotes(ALL_SCANNED.with_array(bits), 5),
        fit_body(make_cylinder_mask(make_rotation(10)), ALL_SCANNED, UPRIGHT_FRAME),
    )
    for plate in (body.upper, body.lower):
        assert compute_coronal_tilt_deg(compute_sample_normals(plate, votes)) == pytest.approx(tilts, abs=0.7)

    vertebra = VertebraGeometry(22, body, True, True, None)
    # Both plates rotate together, so the angle between them is constant.
    span = AngleSpan(vertebra, vertebra, body.upper, body.lower)
    assert compute_interval_half_width_deg(span, compute_coronal_tilt_deg, votes) == pytest.approx(
        1.96 * SHARED_ERROR_DEG, abs=0.7
    )
    upper_only_votes = SampleVotes(ALL_SCANNED.with_array(np.where(POINTS[..., 2] > 0, bits, 31 * (bits >> 2 & 1))), 5)
    expected = np.hypot(2.776 * tilts.std(ddof=1), 1.96 * SHARED_ERROR_DEG)  # Student's t for 4 degrees of freedom
    assert compute_interval_half_width_deg(span, compute_coronal_tilt_deg, upper_only_votes) == pytest.approx(
        expected, rel=0.1
    )
    assert compute_interval_half_width_deg(span, compute_coronal_tilt_deg, SampleVotes(votes.bits, 1)) is None
