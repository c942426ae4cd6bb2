"""Thin-plate splines over a fixed grid of control points (Bookstein 1989)."""

import numpy as np
from scipy import special

from SpineSynthLib.imaging.volume import Array


def compute_spline_matrix(control_points: Array, points: Array) -> Array:
    """Return the (m, n) matrix that maps heights at (n, 2) `control_points` to spline heights at (m, 2) `points`.

    For fixed control points the spline is linear in the heights (Lessmann et al. 2019), so the matrix is the
    interpolant of the identity matrix. It equals SciPy's `RBFInterpolator`, which is slow to import.
    """
    count = len(control_points)
    basis = _evaluate_basis(control_points, control_points)
    side_conditions = np.hstack([basis[:, count:].T, np.zeros((3, 3))])
    coefficients = np.linalg.solve(np.vstack([basis, side_conditions]), np.eye(count + 3, count))
    return _evaluate_basis(control_points, points) @ coefficients


def _evaluate_basis(control_points: Array, points: Array) -> Array:
    """Return the (m, n + 3) radial and affine basis functions at `points`."""
    squared_distances = sum(np.subtract.outer(points[:, axis], control_points[:, axis]) ** 2 for axis in range(2))
    return np.column_stack([special.xlogy(squared_distances, squared_distances), np.ones(len(points)), points])
