"""Tiles with a halo that covers the receptive field, so that their cores join without seams."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import ceil

from SpineSynthLib.imaging.volume import Box, localise_box


@dataclass(frozen=True)
class Tile:
    """`core` and `padded` (the core and its halo) are boxes of the whole volume, in voxels."""

    core: Box
    padded: Box

    @property
    def inner(self) -> Box:
        """The core, in the indices of the padded tile."""
        return localise_box(self.core, self.padded)


def make_tiles(shape: Sequence[int], max_edge: int, halo: int, alignment: int = 8) -> list[Tile]:
    """Split `shape`, a multiple of `alignment`, into near-equal cores of at most about `max_edge` voxels per side."""
    axes = []
    for size in shape:
        count = ceil(size / max(max_edge, alignment))
        edges = [size // alignment * index // count * alignment for index in range(count + 1)]
        axes.append(
            [
                (slice(start, stop), slice(max(start - halo, 0), min(stop + halo, size)))
                for start, stop in pairwise(edges)
            ]
        )
    return [Tile(*zip(*spans, strict=True)) for spans in product(*axes)]


def scale_box(box: Box, cell_voxels: int) -> tuple[slice, ...]:
    """Return `box` in the indices of a tensor whose cells are `cell_voxels` wide."""
    return tuple(slice(axis.start // cell_voxels, axis.stop // cell_voxels) for axis in box)
