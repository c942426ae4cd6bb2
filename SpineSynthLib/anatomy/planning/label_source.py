"""The label map as it was supplied, and what is known about the scan behind it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from SpineSynthLib.anatomy.label_resampling import compute_outline_occupancy
from SpineSynthLib.anatomy.levels import UNKNOWN_LEVEL
from SpineSynthLib.anatomy.mask_sampling import compute_voxel_size_mm, sample_nearest
from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.imaging.resampling import resample_volume, reslice_volume
from SpineSynthLib.imaging.volume import Array, Grid, Volume


@dataclass(frozen=True)
class LabelSource:
    """The origin of the working labels.

    Attributes:
        input_labels: The label map on its own grid.
        scanned: The field of view, on the working grid.
        metadata: The network's outputs, on the grid of `input_labels`.
        is_resampled: Whether the grid of `input_labels` differs from the working grid.
    """

    input_labels: Volume
    scanned: Volume
    metadata: SegmentationMetadata
    is_resampled: bool

    @property
    def scan_grid(self) -> Grid:
        """The grid that limits the resolution, and on which the labels are written."""
        return self.metadata.scan_grid or self.input_labels.grid

    def compute_resolution_mm(self, direction: Array) -> float:
        """Return the effective voxel size along the unit vector `direction`, on the coarser of scan and labels."""
        grids = self.scan_grid, self.input_labels.grid
        return max(compute_voxel_size_mm(grid, direction) for grid in grids)

    def extract_native_mask(self, label: int, mask: Volume, region_lps: Array) -> Volume:
        """Return the working `mask` of `label` at the input's resolution, at least around the points `region_lps`."""
        if not self.is_resampled:
            return mask
        crop = self.input_labels.crop(self.input_labels.grid.get_covering_box(region_lps))
        return crop.with_array(_is_label(crop.array, label))

    def make_inside_test(self, label: int, mask: Volume) -> Callable[[Array], Array]:
        """Return a function that tells which (..., 3) LPS points have `label` both in `mask` and as it is written.

        `mask` is on the working grid, and is written on `scan_grid`.
        """
        written_masks = []
        if grid := self.metadata.scan_grid:
            region = grid.crop(grid.get_covering_box(mask.grid.get_corners_lps()))
            written_masks.append(Volume(self._resample_written_mask(mask, region), region.ijk_to_lps))

        def is_inside(points_lps: Array) -> Array:
            result = np.logical_and.reduce([sample_nearest(volume, points_lps) for volume in (mask, *written_masks)])
            if self.is_resampled:
                result &= _is_label(sample_nearest(self.input_labels, points_lps), label)
            return np.asarray(result)

        return is_inside

    def _resample_written_mask(self, mask: Volume, grid: Grid) -> Array:
        """Return the voxels of `grid` that are certain to be written as `mask`."""
        occupancies = [mask]
        if probability := self.metadata.bone_probability:
            occupancies.append(_compute_min_occupancy(mask, probability))
        padded_matrix = mask.ijk_to_lps.copy()
        padded_matrix[:3, 3] = mask.grid.to_lps(np.full(3, -1))
        padded = (Volume(np.pad(occupancy.array, 1), padded_matrix) for occupancy in occupancies)
        return np.asarray(np.logical_and.reduce([reslice_volume(volume, grid) > 0.5 for volume in padded]))


def _compute_min_occupancy(mask: Volume, bone_probability: Volume) -> Volume:
    """Return a lower bound of the occupancy that `mask` is written with, also beside bone that a user erased."""
    region = bone_probability.crop(bone_probability.grid.get_covering_box(mask.grid.get_corners_lps()))
    probability = resample_volume(region, mask.grid).array
    return mask.with_array(compute_outline_occupancy(mask.array, probability * (mask.array | (probability < 0.5))))


def _is_label(input_values: Array, label: int) -> Array:
    """Return where `input_values` may be `label`. A binary input is numbered only on the working grid."""
    return (input_values == label) | (input_values == UNKNOWN_LEVEL)
