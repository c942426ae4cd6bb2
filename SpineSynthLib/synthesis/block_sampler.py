"""Dropout samples of any set of blocks of 4x4x4 voxels. The block of corner i covers the voxels 4i - 2 to 4i + 1.

The encoder has no dropout, so it runs once: its fine stages per tile, and its coarse stages on the whole volume. A
sample has the same dropout masks everywhere, so neither the tiles nor the choice of blocks changes a block's result.
"""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from SpineSynthLib.progress import ProgressCallback
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.fused_decoder import BLOCK_CELLS, FusedDecoderBlock, find_adjacent_cells
from SpineSynthLib.synthesis.moments import MomentField, MomentHead
from SpineSynthLib.synthesis.network import CELL_VOXELS, Generator
from SpineSynthLib.synthesis.parallel import run_chunks
from SpineSynthLib.synthesis.tiling import make_tiles, scale_box

BLOCK_VOXELS = 4
CONTEXT_COUNT = 3
"""The decoder's two coarse stages run for this many samples. Later ones reuse their outputs in turn."""
PROGRESS_STAGE = "Synthesizing"


class BlockSampler:
    """The features of the padded `mr` that samples share. `masks` is the result of `draw_sample_masks`."""

    def __init__(
        self, generator: Generator, mr: Tensor, masks: list[Tensor], device: Device, progress: ProgressCallback
    ) -> None:
        self.generator, self.fine_masks, self.chunk_blocks = generator, masks[2], device.chunk_blocks
        with device.autocast():
            skip_term, skip4 = _encode_tiles(generator, mr, device, progress)
            skip8, bottleneck = generator.encode_coarse(skip4)
            contexts = generator.rise8(bottleneck, skip8, masks[0][:CONTEXT_COUNT])
            self.coarse_features = [
                generator.rise4(context[None], skip4, mask[None]).movedim(1, -1).flatten(0, 3)
                for context, mask in zip(contexts, masks[1], strict=False)
            ]
        self.level_probabilities = generator.predict_level_logits(contexts).softmax(dim=-1)
        self.coarse_shape, self.fine_shape = skip4.shape[2:], skip_term.shape[:3]
        self.decoder = FusedDecoderBlock(generator.rise2, skip_term)
        self.head = MomentHead(generator, device.dtype)

    def sample_blocks(self, corners: Tensor, sample_indices: range) -> tuple[Tensor, Tensor]:
        """Return the (fields, 8 voxels, cells) moments and the (cells, 3) offsets of all cells of the blocks."""
        decode = self._make_decoder(corners, sample_indices)
        moments = torch.empty(len(MomentField), CELL_VOXELS, len(corners), BLOCK_CELLS, device=corners.device)
        offsets = torch.empty(len(corners), BLOCK_CELLS, 3, device=corners.device)

        def sample_chunk(chunk: slice) -> None:
            features = decode(chunk, None)
            self.head.compute_moments(features, sample_indices, moments[:, :, chunk].flatten(2))
            offsets[chunk] = self.generator.predict_offsets_mm(features.mean(dim=0)).view(-1, BLOCK_CELLS, 3)

        run_chunks(sample_chunk, len(corners), self.chunk_blocks // len(sample_indices), corners.device)
        return moments.flatten(2), offsets.flatten(0, 1)

    def sample_cells(self, corners: Tensor, is_selected: Tensor, sample_indices: range) -> Tensor:
        """Return the (fields, 8 voxels, cells) moments of the cells that the (blocks, 8) mask `is_selected` marks."""
        has_selection = is_selected.any(dim=1)
        corners, is_selected = corners[has_selection], is_selected[has_selection]
        decode = self._make_decoder(corners, sample_indices)
        starts = [0, *is_selected.sum(dim=1).cumsum(0).tolist()]
        moments = torch.empty(len(MomentField), CELL_VOXELS, starts[-1], device=corners.device)

        def sample_chunk(chunk: slice) -> None:
            selection = is_selected[chunk].flatten().nonzero()[:, 0]
            features = decode(chunk, selection)
            self.head.compute_moments(features, sample_indices, moments.narrow(2, starts[chunk.start], len(selection)))

        run_chunks(sample_chunk, len(corners), self.chunk_blocks // len(sample_indices), corners.device)
        return moments

    def _make_decoder(self, corners: Tensor, sample_indices: range) -> Callable[[slice, Tensor | None], Tensor]:
        """Return `FusedDecoderBlock.decode` as a function of a chunk of `corners` and of its `selection`."""
        projected, rows = self._project_cells(find_adjacent_cells(corners, self.coarse_shape), sample_indices)
        cells = find_adjacent_cells(2 * corners, self.fine_shape)
        return lambda chunk, selection: self.decoder.decode(projected, rows[chunk], cells[chunk], selection)

    def _project_cells(self, cells: Tensor, sample_indices: range) -> tuple[Tensor, Tensor]:
        """Return the `projected` and `coarse_rows` of `FusedDecoderBlock.decode` for the stride-4 `cells`."""
        is_needed = cells.new_zeros(prod(self.coarse_shape) + 1).index_fill_(0, cells.flatten(), 1)
        inside_cells = is_needed[:-1].nonzero()[:, 0]
        features = [coarse.index_select(0, inside_cells) for coarse in self.coarse_features]
        projected = features[0].new_empty(len(sample_indices), len(inside_cells) + 1, len(self.decoder.project_bias))
        projected[:, -1] = 0
        for output, index in zip(projected, sample_indices, strict=True):
            self.decoder.project(features[index % CONTEXT_COUNT], self.fine_masks[index], output[:-1])
        return projected, is_needed.cumsum(0).sub_(1)[cells]


def _encode_tiles(
    generator: Generator, mr: Tensor, device: Device, progress: ProgressCallback
) -> tuple[Tensor, Tensor]:
    """Return the (z, y, x, channels) conv(skip) at stride 2, and the (1, channels, z, y, x) skip at stride 4."""
    architecture = generator.architecture
    tiles = make_tiles(mr.shape, device.tile_voxels, architecture.fine_reach)

    def encode_tile(index: int) -> tuple[Tensor, Tensor]:
        progress(PROGRESS_STAGE, index / len(tiles))
        skip2, skip4 = generator.encode_fine(mr[tiles[index].padded][None, None])
        return generator.rise2.conv(skip2)[0].movedim(0, -1), skip4[0].movedim(0, -1)

    if len(tiles) == 1:
        skip_term, skip4 = encode_tile(0)
    else:
        skip_term, skip4 = (
            mr.new_empty(*(size // stride for size in mr.shape), width, dtype=device.dtype)
            for stride, width in ((2, architecture.features), (4, architecture.widths[1]))
        )
        for index, tile in enumerate(tiles):
            for stride, output, features in zip((2, 4), (skip_term, skip4), encode_tile(index), strict=True):
                output[scale_box(tile.core, stride)] = features[scale_box(tile.inner, stride)]
    return skip_term, skip4[None].movedim(-1, 1)
