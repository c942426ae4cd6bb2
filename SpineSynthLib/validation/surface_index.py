"""A spatial index for fast nearest-point queries on a surface."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from SpineSynthLib.imaging.volume import Array

SAMPLE_COUNT = 8000
MAP_VOXELS = 80_000
MAP_MARGIN = 0.1


@dataclass(frozen=True)
class SurfaceIndex:
    """Points sampled uniformly on a surface, with their unit normals, a k-d tree and two voxel maps.

    The maps are in xyz order: `nearest_map` holds the index of the nearest sample, `distance_map_mm` its distance.
    """

    points: Array
    normals: Array
    spacing_mm: float
    tree: KDTree
    map_origin: Array
    map_voxel_mm: float
    nearest_map: Array
    distance_map_mm: Array

    def find_nearest(self, points: Array) -> Array:
        """Return the index of the nearest sample to each of (..., 3) `points`, from the k-d tree."""
        return self.tree.query(points, eps=0.2)[1]

    def find_nearest_approximate(self, points: Array) -> Array:
        """Return the index of the nearest sample to each of (..., 3) `points`, from the voxel map."""
        return self.nearest_map.take(
            np.ravel_multi_index(self.to_voxel_indices(points).T, self.nearest_map.shape, mode="clip").T
        )

    def to_voxel_indices(self, points: Array) -> Array:
        return ((points - self.map_origin) / self.map_voxel_mm).astype(np.intp)


def build_surface_index(triangles: Array) -> SurfaceIndex:
    """Index (n, 3, 3) triangle vertices. Sampling by area makes the search independent of the mesh resolution."""
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    areas = np.linalg.norm(normals, axis=1) / 2
    cumulative_areas = areas.cumsum(dtype=float)
    faces = cumulative_areas.searchsorted((np.arange(SAMPLE_COUNT) + 0.5) * cumulative_areas[-1] / SAMPLE_COUNT)
    points = np.einsum("nk,nkj->nj", np.random.default_rng(0).dirichlet((1, 1, 1), SAMPLE_COUNT), triangles[faces])

    size = np.ptp(points, axis=0)
    margin = MAP_MARGIN * size.max()
    origin, voxel_mm = points.min(axis=0) - margin, float(np.cbrt(np.prod(size + 2 * margin) / MAP_VOXELS))
    sample_indices = np.full(((size + 2 * margin) / voxel_mm).astype(int) + 1, -1)
    sample_indices[*((points - origin) / voxel_mm).astype(int).T] = np.arange(SAMPLE_COUNT)
    distances, nearest_voxels = ndimage.distance_transform_edt(sample_indices < 0, return_indices=True)
    return SurfaceIndex(
        points=points,
        normals=normals[faces] / (2 * areas[faces, None]),
        spacing_mm=float(np.sqrt(cumulative_areas[-1] / SAMPLE_COUNT)),
        tree=KDTree(points, leafsize=16, balanced_tree=False),
        map_origin=origin,
        map_voxel_mm=voxel_mm,
        nearest_map=sample_indices[*nearest_voxels],
        distance_map_mm=distances * voxel_mm,
    )
