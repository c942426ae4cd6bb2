import numpy as np
from scipy.spatial import KDTree

from SpineSynthLib.anatomy.nearest_points import CHUNK_PAIRS, find_nearest_points


def test_find_nearest_points_equals_kd_tree_over_several_chunks():
    generator = np.random.default_rng(0)
    points, targets = generator.normal(900, 30, (CHUNK_PAIRS // 20, 3)), generator.normal(900, 30, (50, 3))
    np.testing.assert_allclose(find_nearest_points(points, targets), KDTree(targets).query(points))
