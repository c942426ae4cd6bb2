"""The partition network's input grid: aligned with a vertebra's frame, with cells that scale with its pitch."""

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.local_frames import LocalFrame
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Grid, Volume

SHAPE_ZYX = (24, 32, 32)
CENTRE_XYZ = np.array([15.5, 13.0, 11.5])
CELLS_PER_LEVEL = 13
BLUR_CELLS = 0.35


def get_cell_size_mm(frame: LocalFrame) -> float:
    """Return the spacing of the input grid of `frame`."""
    return frame.size_mm / CELLS_PER_LEVEL


def make_input_grid(frame: LocalFrame) -> Grid:
    """Return the grid of `SHAPE_ZYX` cells that has the origin of `frame` at the index `CENTRE_XYZ`."""
    return Grid(SHAPE_ZYX, frame.make_ijk_to_lps(-CENTRE_XYZ * get_cell_size_mm(frame), get_cell_size_mm(frame)))


def blur_mask(mask: Volume, frame: LocalFrame) -> Volume:
    """Return `mask` (1 mm working grid) as float32, low-pass filtered for resampling to the input grid of `frame`."""
    sigma = BLUR_CELLS * get_cell_size_mm(frame)
    return mask.with_array(ndimage.gaussian_filter(mask.array, sigma, output=np.float32, truncate=2))


def compute_occupancy(mask: Volume, frame: LocalFrame) -> Volume:
    """Return the fraction of each cell of the input grid of `frame` that `mask` occupies."""
    grid = make_input_grid(frame)
    cropped_mask = mask.crop(mask.grid.get_covering_box(grid.get_corners_lps()))
    return resample_volume(blur_mask(cropped_mask, frame), grid, outside=0)
