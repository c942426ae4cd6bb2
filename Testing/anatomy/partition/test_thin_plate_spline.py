import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.special import xlogy

from SpineSynthLib.anatomy.partition.thin_plate_spline import compute_spline_matrix

CONTROL_POINTS = np.argwhere(np.ones((8, 8))) / 7


@given(st.integers(0, 99))
def test_spline_matrix_reproduces_thin_plate_function_between_control_points(seed):
    """A plane plus r^2 log r terms whose coefficients are orthogonal to all planes is its own interpolant."""
    rng = np.random.default_rng(seed)
    points = np.vstack([CONTROL_POINTS, rng.uniform(-0.2, 1.2, (30, 2))])
    affine_terms = np.c_[np.ones(len(points)), points]
    coefficients = null_space(affine_terms[:64].T) @ rng.normal(size=61)
    radii = np.linalg.norm(points[:, None] - CONTROL_POINTS, axis=-1)
    expected = xlogy(radii**2, radii) @ coefficients + affine_terms @ rng.normal(size=3)
    assert compute_spline_matrix(CONTROL_POINTS, points) @ expected[:64] == pytest.approx(expected, abs=1e-6)
