import numpy as np
import pytest

from SpineSynthLib.anatomy.local_frames import LocalFrame
from SpineSynthLib.anatomy.mask_sampling import find_surface_corners_lps
from SpineSynthLib.anatomy.planning.isthmus import fit_isthmus
from SpineSynthLib.anatomy.planning.line_search import make_line_frame
from SpineSynthLib.imaging.volume import Grid, Volume
from Testing.helpers import get_voxel_positions, make_matrix

GRID = Grid((45, 45, 45), make_matrix(origin=(-22, -22, -22)))


def fit_hourglass(frame, width_mm, height_mm, gap_mm=0):
    """Fit a tube along y of `frame` with an elliptical waist at its origin, from a displaced and tilted start."""
    x, y, z = np.moveaxis(frame.to_local(get_voxel_positions(GRID)), -1, 0)
    flare_mm = 2 * y**2 / frame.size_mm
    inside = (x / (width_mm / 2 + flare_mm)) ** 2 + (z / (height_mm / 2 + flare_mm)) ** 2 < 1
    mask = Volume(inside & (abs(y) >= gap_mm / 2), GRID.ijk_to_lps)
    start_lps = frame.to_lps(np.array([0.02, -0.08, 0.03]) * frame.size_mm)
    initial = make_line_frame(start_lps, frame.axes @ (0.15, -1, -0.15), frame.up, frame.size_mm)
    return fit_isthmus(mask, find_surface_corners_lps(mask), initial, frame.up)


def test_fit_isthmus_finds_waist_without_bias_for_any_pose_and_scale():
    errors_mm = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        axes = make_matrix(angles_deg=rng.uniform(-37, 37, 3))[:3, :3]
        centre, scale, width_mm = rng.uniform(-0.5, 0.5, 3), rng.uniform(0.6, 1), rng.uniform(5, 11)
        isthmus = fit_hourglass(LocalFrame(centre, axes, 30 * scale), scale * width_mm, scale * 13)
        errors_mm.append(isthmus.width_mm - scale * width_mm)
        assert isthmus.height_mm == pytest.approx(scale * 13, abs=0.8)
        assert np.linalg.norm(isthmus.frame.centre_lps - centre) < 1.3
        assert np.degrees(np.arccos(min(-isthmus.direction @ axes[:, 1], 1))) < 8  # The start is 12 degrees off.
    assert abs(np.mean(errors_mm)) < 0.15
    assert np.percentile(np.abs(errors_mm), 90) < 0.4
    assert np.abs(errors_mm).max() < 0.8  # Walls parallel to the voxel faces are known only to the nearest voxel.


def test_fit_isthmus_gives_zero_width_for_interrupted_tube():
    assert fit_hourglass(LocalFrame(np.zeros(3), np.eye(3), 30), 7, 13, gap_mm=2.5).width_mm == 0
