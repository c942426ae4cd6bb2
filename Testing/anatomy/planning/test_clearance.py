import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.anatomy.local_frames import LocalFrame
from SpineSynthLib.anatomy.mask_sampling import sample_nearest
from SpineSynthLib.anatomy.planning.clearance import VertebraWalls
from SpineSynthLib.imaging.volume import Grid, Volume
from Testing.helpers import get_voxel_positions, make_matrix, triple_strategy


@pytest.fixture(scope="module")
def walls():
    """A block from y = -30 to 21 with side walls at |x| = 18, and a canal at |x| < 8 from y = 0 to 15."""
    grid = Grid((24, 60, 44), make_matrix(origin=(-21.5, -34.5, -11.5)))
    x, y, z = np.moveaxis(get_voxel_positions(grid), -1, 0)
    mask = (abs(x) < 18) & (y > -30) & (y < 21) & (abs(z) < 9) & ~((abs(x) < 8) & (y > 0) & (y < 15))
    return VertebraWalls.from_mask(Volume(mask, grid.ijk_to_lps), LocalFrame(np.array([0, 6, 0]), np.eye(3), 30))


@pytest.mark.parametrize(
    ("x", "entry_y", "tip_y", "overall_mm", "canal_mm", "front_mm"),
    [
        pytest.param(12, 21, -20, 2, 2, 10, id="inside"),
        pytest.param(-12, 35, -20, 2, 2, 10, id="entry behind the bone"),
        pytest.param(15, 21, -20, 1, 5, 10, id="near the lateral wall"),
        pytest.param(9, 21, -20, -1, -1, 10, id="medial breach"),
        pytest.param(3, 21, -20, -7, -7, 10, id="through the canal"),
        pytest.param(12, 21, -29, 1, 2, 1, id="near the front wall"),
        pytest.param(12, 21, -34, -4, 2, -4, id="through the front wall"),
        pytest.param(17, 21, -20, -1, 7, 10, id="lateral breach"),
    ],
)
def test_compute_clearance_equals_distances_in_block(walls, x, entry_y, tip_y, overall_mm, canal_mm, front_mm):
    clearance = walls.compute_clearance((x, entry_y, 0), (x, tip_y, 0), 4)
    assert clearance.overall_mm == pytest.approx(overall_mm, abs=0.3)
    assert clearance.canal_mm == pytest.approx(canal_mm, abs=0.3)
    assert clearance.front_mm == pytest.approx(front_mm, abs=0.3)


def test_compute_clearance_is_negative_for_line_that_misses_bone(walls):
    clearance = walls.compute_clearance((30, 21, 0), (30, -20, 0), 4)
    assert clearance.overall_mm == pytest.approx(-14, abs=0.3)
    assert clearance.canal_mm > 0


@given(triple_strategy(-60, 60), triple_strategy(-60, 60), st.floats(1, 10), st.booleans())
def test_compute_clearance_is_finite_and_negative_if_tip_is_outside(walls, entry, tip, diameter_mm, has_zero_length):
    clearance = walls.compute_clearance(tip if has_zero_length else entry, tip, diameter_mm)
    assert np.isfinite([clearance.overall_mm, clearance.canal_mm, clearance.front_mm]).all()
    assert clearance.overall_mm <= min(clearance.canal_mm, clearance.front_mm)
    assert clearance.overall_mm <= 0 or sample_nearest(walls.mask, np.array([tip]))[0]
