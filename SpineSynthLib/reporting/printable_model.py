"""One closed, connected surface of the whole spine, for 3D printing."""

from itertools import combinations
from math import dist

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D

from SpineSynthLib.imaging.components import label_components
from SpineSynthLib.imaging.meshes import get_points_and_faces, make_polydata
from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box, merge_boxes
from SpineSynthLib.synthesis.bone_features import sum_binomial

FULL_OCCUPANCY = 64
"""The value of `sum_binomial` inside the mask."""
CONTOUR_VALUE = FULL_OCCUPANCY / 2 - 0.5
"""Between two integers, so that no two vertices coincide. Below one half, so that a gap of one voxel closes."""
STRUT_RADIUS_VOXELS = 3
MIN_COMPONENT_VOXELS = 100
STRUT_SEARCH_POINT_COUNT = 10_000
PADDING_VOXELS = STRUT_RADIUS_VOXELS + 3


def make_printable_model(labels: Volume, discs: Volume | None) -> vtkPolyData:
    """Return the outer surface of the vertebrae and the discs as one watertight, connected mesh in LPS.

    A component that no disc connects is attached by a cylindrical strut, or omitted if it is smaller than
    `MIN_COMPONENT_VOXELS`. Cavities are filled.

    Args:
        labels: A non-empty label map on the working grid.
        discs: The discs on the same grid, if any.
    """
    box = merge_boxes(labels.find_nonzero_box(), discs.find_nonzero_box(1) if discs else None)
    labels = labels.crop(box)
    mask = labels.array > 0
    if discs:
        is_disc = discs.crop(box).array > 0
        mask |= is_disc
        mask[1:] |= is_disc[:-1]  # A segmented disc may exclude the cartilage of the end plates.
        mask[:-1] |= is_disc[1:]
    solid = labels.with_array(mask).crop(compute_bounding_box(mask))
    occupancy = sum_binomial(np.pad(solid.array, PADDING_VOXELS).view(np.uint8))
    if occupancy.max() < CONTOUR_VALUE:  # The blur has removed a mask of isolated voxels.
        _draw_strut(occupancy, *[np.array(np.unravel_index(occupancy.argmax(), occupancy.shape))] * 2)
    for strut in _plan_struts(_remove_small_components(occupancy)):
        _draw_strut(occupancy, *strut)
    # With one connected solid and one connected background, the isosurface is a single shell.
    background_ids, background_count = label_components(occupancy < CONTOUR_VALUE)
    if background_count > 1:
        occupancy[background_ids > 1] = FULL_OCCUPANCY
    del background_ids
    points_zyx, faces = _extract_isosurface(occupancy)
    points_lps = solid.grid.to_lps(points_zyx - PADDING_VOXELS)
    return make_polydata(points_lps.astype(np.float32), faces)


def _remove_small_components(occupancy: Array) -> list[Array]:
    """Erase the components below `MIN_COMPONENT_VOXELS`, except the largest. Return zyx samples of each other one."""
    is_solid = occupancy > CONTOUR_VALUE
    flat_indices, component_ids = np.flatnonzero(is_solid), label_components(is_solid)[0][is_solid]
    sizes = np.bincount(component_ids)
    is_kept = sizes >= MIN_COMPONENT_VOXELS
    is_kept[sizes.argmax()] = True
    occupancy.put(flat_indices[~is_kept[component_ids]], 0)
    samples = (
        flat_indices[component_ids == component_id][:: 1 + sizes[component_id] // STRUT_SEARCH_POINT_COUNT]
        for component_id in np.flatnonzero(is_kept)
    )
    return [np.transpose(np.unravel_index(indices, occupancy.shape)) for indices in samples]


def _plan_struts(components: list[Array]) -> list[tuple[Array, Array]]:
    """Return the end points of the edges of a minimum spanning tree of `components`, by Kruskal's algorithm.

    `scipy.sparse.csgraph` and `scipy.spatial` take longer to import than this whole module takes to run.
    """
    edges = {
        (first, second): _find_closest_points(components[first], components[second])
        for first, second in combinations(range(len(components)), 2)
    }
    tree_ids, struts = np.arange(len(components)), []
    for first, second in sorted(edges, key=lambda pair: dist(*edges[pair])):
        if tree_ids[first] != tree_ids[second]:
            tree_ids[tree_ids == tree_ids[second]] = tree_ids[first]
            struts.append(edges[first, second])
    return struts


def _find_closest_points(first: Array, second: Array) -> tuple[Array, Array]:
    """Return one of each of two sets of (n, 3) points, at a local minimum of distance, by alternating projection."""
    stop = second.mean(axis=0)
    for _ in range(4):
        start = first[np.square(first - stop).sum(axis=1).argmin()]
        stop = second[np.square(second - start).sum(axis=1).argmin()]
    return start, stop


def _draw_strut(occupancy: Array, start_zyx: Array, stop_zyx: Array) -> None:
    """Add a capsule of radius `STRUT_RADIUS_VOXELS` between two voxel indices to `occupancy`."""
    margin = STRUT_RADIUS_VOXELS + 1
    low, high = np.sort([start_zyx, stop_zyx], axis=0).round().astype(int)
    box = tuple(map(slice, low - margin, high + margin + 1))
    offsets = np.moveaxis(np.mgrid[box], 0, -1) - start_zyx
    axis = stop_zyx - start_zyx
    fractions = (offsets @ axis / max(axis @ axis, 1)).clip(0, 1)
    distances = np.linalg.norm(offsets - fractions[..., None] * axis, axis=-1)
    strut = FULL_OCCUPANCY * ((margin - distances) / 2).clip(0, 1)
    np.maximum(occupancy[box], strut.astype(np.uint8), out=occupancy[box])


def _extract_isosurface(occupancy: Array) -> tuple[Array, Array]:
    """Return the isosurface at `CONTOUR_VALUE`: its points as zyx indices, and its faces."""
    image, contour = vtkImageData(), vtkFlyingEdges3D()
    image.SetDimensions(*occupancy.shape[::-1])
    image.GetPointData().SetScalars(numpy_to_vtk(occupancy.ravel()))
    contour.SetInputData(image)
    contour.SetValue(0, CONTOUR_VALUE)
    contour.ComputeNormalsOff()
    contour.ComputeScalarsOff()
    contour.Update()
    points, faces = get_points_and_faces(contour.GetOutput())
    return points[:, ::-1], faces
