"""The space between two adjacent vertebral bodies, sampled by rays along the column."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.local_frames import LocalFrame, make_axes
from SpineSynthLib.anatomy.mask_sampling import find_first_crossing
from SpineSynthLib.anatomy.morphometry.end_plates import MIN_RAYS
from SpineSynthLib.imaging.mask_operations import find_mask_indices, select_rows
from SpineSynthLib.imaging.resampling import reslice_volume
from SpineSynthLib.imaging.volume import Array, Grid, Volume, compute_bounding_box
from SpineSynthLib.threads import map_in_threads

RAY_COUNT_YX = (45, 53)
RAY_STEP_LEVELS = 1 / 26
MAX_HEIGHT_LEVELS = 0.6
MAX_DISTANCE_LEVELS = 1.6
RIM_TOLERANCE_LEVELS = 0.13
"""How much longer than the fitted wedge a ray may be. A longer ray has passed the rim of an end plate."""
CENTRAL_AREA_FRACTION = 0.8


@dataclass(frozen=True)
class DiscSpace:
    """The facing surfaces of two bones, as height maps on rays that run caudally.

    Attributes:
        lower_label: The bone below the space.
        ray_grid: The samples of the rays. Its z index increases caudally.
        top: The (y, x) continuous z index of the upper bone's surface.
        bottom: The same for the lower bone.
        footprint: The (y, x) mask of the rays that end on both end plates.
        bones: The masks of the upper and the lower bone.
    """

    lower_label: int
    ray_grid: Grid
    top: Array
    bottom: Array
    footprint: Array
    bones: tuple[Volume, Volume]

    def get_surface_points_lps(self, heights: Array, rays: Array) -> Array:
        """Return the (n, 3) points of the height map `heights` on the rays in the mask `rays`."""
        return self.ray_grid.to_lps(np.stack([heights[rays], *np.nonzero(rays)], axis=1))

    def find_central_rays(self) -> Array:
        """Return the mask of the `CENTRAL_AREA_FRACTION` of `footprint` that is furthest from its edge."""
        depths = ndimage.distance_transform_edt(np.pad(self.footprint, 1))[1:-1, 1:-1]
        return depths >= np.quantile(depths[self.footprint], 1 - CENTRAL_AREA_FRACTION)

    def compute_height_mm(self) -> float:
        """Return the mean distance between the bones over the central rays."""
        lengths = (self.bottom - self.top)[self.find_central_rays()].clip(0)
        return float(lengths.mean() * self.ray_grid.spacing_zyx_mm[0])

    @cached_property
    def mask(self) -> Volume:
        """The voxels between the surfaces. The grid is aligned with that of `bones`, and may extend beyond it."""
        surfaces = [self.get_surface_points_lps(heights, self.footprint) for heights in (self.top, self.bottom)]
        indices = self.bones[0].grid.to_index(np.concatenate(surfaces))
        start, matrix = np.floor(indices.min(axis=0)), self.bones[0].ijk_to_lps.copy()
        matrix[:3, 3] = self.bones[0].grid.to_lps(start)
        grid = Grid(tuple((indices.max(axis=0) - start + 2).astype(int).tolist()), matrix)
        ray_shape = self.ray_grid.shape_zyx
        depths = np.arange(ray_shape[0], dtype=np.float32)[:, None, None]
        occupancy = (np.minimum(depths - self.top, self.bottom - depths) + 0.5).clip(0, 1) * self.footprint
        return Volume(reslice_volume(Volume(occupancy, self.ray_grid.ijk_to_lps), grid) > 0.4, matrix)

    def find_voxels(self, grid: Grid) -> Array:
        """Return the (n, 3) indices of the voxels of `mask` in the working `grid`."""
        indices = find_mask_indices(self.mask.array) + np.rint(grid.to_index(self.mask.ijk_to_lps[:3, 3])).astype(int)
        return select_rows(indices, ((indices >= 0) & (indices < grid.shape_zyx)).all(axis=1))


def find_disc_spaces(
    bones: Mapping[int, Volume], frames: Mapping[int, LocalFrame], previous: Mapping[int, DiscSpace]
) -> dict[int, DiscSpace]:
    """Return the space below each vertebra whose body faces the next body or the sacrum.

    Args:
        bones: The masks of the bodies and of the sacrum, in cranial-to-caudal order.
        frames: The frames of the bodies.
        previous: An earlier result. A space is reused if both of its masks are the same objects.
    """
    lower_labels = dict(pairwise(bones))

    def find_space(upper: int) -> DiscSpace | None:
        lower = lower_labels[upper]
        if upper in previous and previous[upper].bones == (bones[upper], bones[lower]):
            return previous[upper]
        ray_grid = _make_ray_grid(frames[upper], frames.get(lower))
        return _cast_rays(bones[upper], bones[lower], lower, ray_grid) if ray_grid else None

    return {label: space for label, space in map_in_threads(find_space, lower_labels).items() if space}


def _make_ray_grid(upper: LocalFrame, lower: LocalFrame | None) -> Grid | None:
    """Return rays from the centre of `upper` to that of `lower`, or None if the two are not adjacent.

    Without `lower`, the rays extend below `upper` by more than the thickest disc.
    """
    up, length_mm, centre = upper.up, 1.2 * upper.size_mm, upper.centre_lps - 0.6 * upper.size_mm * upper.up
    if lower:
        up, centre = upper.up + lower.up, (upper.centre_lps + lower.centre_lps) / 2
        length_mm = float(np.linalg.norm(upper.centre_lps - lower.centre_lps))
    if length_mm > MAX_DISTANCE_LEVELS * upper.size_mm:
        return None
    step_mm = RAY_STEP_LEVELS * upper.size_mm
    shape_zyx = (round(length_mm / step_mm) + 3, *RAY_COUNT_YX)
    spacing_xyz_mm = step_mm * np.array([1, 1, -1])
    frame = LocalFrame(centre, make_axes(up, upper.axes[:, 1]), upper.size_mm)
    return Grid(shape_zyx, frame.make_ijk_to_lps(-spacing_xyz_mm * (np.array(shape_zyx[::-1]) - 1) / 2, spacing_xyz_mm))


def _cast_rays(upper: Volume, lower: Volume, lower_label: int, ray_grid: Grid) -> DiscSpace | None:
    """Return the space between the masks `upper` and `lower`, or None if too few rays end on both."""
    if not (upper.array.any() and lower.array.any()):
        return None
    above, below = (reslice_volume(mask.crop(compute_bounding_box(mask.array, 1)), ray_grid) for mask in (upper, lower))
    above[-1] = below[0] = 0
    top, bottom = len(above) - 1 - find_first_crossing(above[::-1]), find_first_crossing(below)
    lengths = (bottom - top) * RAY_STEP_LEVELS
    is_hit = (above.max(axis=0) > 0.5) & (below.max(axis=0) > 0.5)
    footprint = is_hit & (lengths < MAX_HEIGHT_LEVELS)
    y, x = np.indices(footprint.shape)
    design_matrix = np.stack([y, x, np.ones_like(x)], axis=-1)
    for _ in range(2):
        if footprint.sum() < MIN_RAYS:
            return None
        wedge = design_matrix @ np.linalg.lstsq(design_matrix[footprint], lengths[footprint], rcond=None)[0]
        footprint = is_hit & (lengths < wedge + RIM_TOLERANCE_LEVELS)
    # Filling restores the rays that end in a depression of a plate, such as a Schmorl node.
    footprint = ndimage.binary_opening(ndimage.binary_fill_holes(footprint) & is_hit)
    if footprint.sum() < MIN_RAYS:
        return None
    return DiscSpace(lower_label, ray_grid, top, bottom, footprint, (upper, lower))
