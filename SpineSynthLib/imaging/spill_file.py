"""Temporary files for the volumes of a large scan that cover its whole field of view."""

import weakref
from collections.abc import Iterable
from math import prod
from tempfile import TemporaryFile
from threading import Lock

import numpy as np

from SpineSynthLib import heap
from SpineSynthLib.imaging.lazy_volume import LazyVolume
from SpineSynthLib.imaging.volume import EMPTY_BOX, Array, Box, Grid, Volume


class _SpillFile:
    """A zyx array in an anonymous file, which is deleted with this object or when the process ends.

    The file is not memory-mapped: mapped pages stay resident once they are read, and a full disk would crash a write.
    """

    def __init__(self, slabs: Iterable[Array]) -> None:
        self._file, self._lock = TemporaryFile(), Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        try:
            for slab in slabs:
                self._file.write(np.ascontiguousarray(slab).data)
                self._dtype, (self._row_count, self._column_count) = slab.dtype, slab.shape[1:]
            self._file.flush()
        except OSError as error:
            message = f"this large scan could not be stored in the temporary directory (TMPDIR): {error.strerror}"
            raise OSError(error.errno, message) from None

    def read_box(self, box: Box) -> Array:
        """Return a copy of `box`, which has explicit bounds."""
        planes, rows, columns = box
        array = np.empty([axis.stop - axis.start for axis in box], self._dtype)
        whole_rows = np.empty((array.shape[1], self._column_count), self._dtype)
        with self._lock:
            for z, plane in enumerate(array, planes.start):
                self._file.seek((z * self._row_count + rows.start) * self._column_count * self._dtype.itemsize)
                self._file.readinto(whole_rows.data)
                plane[:] = whole_rows[:, columns]
        return array


def is_large_grid(grid: Grid) -> bool:
    """Return whether `grid` has so many voxels that its volumes are kept out of memory."""
    return prod(grid.shape_zyx) >= heap.MIN_VOXELS


def collect_slabs(slabs: Iterable[Array], grid: Grid) -> Volume:
    """Return the volume of `slabs`, consecutive arrays that fill `grid` along z. On a large grid, it is in a file."""
    if is_large_grid(grid):
        return _spill_slabs(slabs, grid)
    arrays = list(slabs)
    return Volume(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), grid.ijk_to_lps, grid.sform)


def spill_volume(volume: Volume) -> Volume:
    """Return a copy of `volume` whose voxels are in a file."""
    return _spill_slabs((volume.crop(box).array for box in volume.grid.split_into_slabs()), volume.grid)


def _spill_slabs(slabs: Iterable[Array], grid: Grid) -> Volume:
    return LazyVolume(grid, EMPTY_BOX, _SpillFile(slabs).read_box)
