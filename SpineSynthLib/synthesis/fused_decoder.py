"""A decoder for repeated sampling that equals `DecoderBlock`, at under a third of its cost and only where it is needed.

A `DecoderBlock` computes conv(skip + upsample(projected)), and dropout affects only `projected`, so conv(skip) is
computed once. The other term, a 3x3x3 convolution of a nearest-neighbour upsampling, is a linear map from the 8 coarse
cells that meet at a corner to the 8 fine cells that meet there. Those fine cells are the corner's *block*. Any set of
blocks is therefore decoded by one gather and one matrix product.

Corners are (n, 3) zyx indices; corner i lies between the cells i - 1 and i.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.synthesis.network import DecoderBlock

BLOCK_CELLS = 8
FUSED_TAPS = torch.tensor([[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])
"""Indexed by [position in the block, tap of the fused kernel, tap of the 3x3x3 kernel]."""


def find_adjacent_cells(corners: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the (n, 8) flat indices of the cells at `corners` in a grid of `shape`; its cell count where outside."""
    z, y, x = (corners[:, axis, None] + torch.arange(-1, 1, device=corners.device) for axis in range(3))
    z, y, x = (
        (index * stride).masked_fill_((index < 0) | (index >= size), prod(shape))
        for index, size, stride in zip((z, y, x), shape, (shape[1] * shape[2], shape[2], 1), strict=True)
    )
    return (z[:, :, None, None] + y[:, None, :, None] + x[:, None, None]).clamp_(max=prod(shape)).flatten(1)


class FusedDecoderBlock:
    """One decoder block of a volume. `skip_term` is its (z, y, x, channels) conv(skip), with the bias."""

    def __init__(self, block: DecoderBlock, skip_term: Tensor) -> None:
        self.skip_term = skip_term.flatten(0, 2)
        taps = FUSED_TAPS.to(block.conv.weight)
        fused_weight = torch.einsum("aiz,bjy,ckx,onzyx->abcoijkn", taps, taps, taps, block.conv.weight)
        self.fused_weight = fused_weight.flatten(0, 3).flatten(1, 3)[:, None].to(skip_term.dtype).movedim(-1, 1)
        self.project_weight, self.project_bias = (
            block.get_parameter(name).to(skip_term.dtype) for name in ("project.weight", "project.bias")
        )

    def project(self, coarse: Tensor, dropout_mask: Tensor, output: Tensor) -> None:
        """Fill `output` with the projection of the (cells, channels) `coarse`, whose channels `dropout_mask` masks."""
        torch.addmm(self.project_bias, coarse, (self.project_weight * dropout_mask.to(coarse)).T, out=output)

    def decode(
        self, projected: Tensor, coarse_rows: Tensor, fine_cells: Tensor, selection: Tensor | None = None
    ) -> Tensor:
        """Return the (samples, cells, channels) features of n blocks.

        Args:
            projected: The outputs of `project` per sample, with a row of zeros for cells outside the volume.
            coarse_rows: The (n, 8) rows of `projected` at the blocks' corners.
            fine_cells: The (n, 8) cells of the blocks, from `find_adjacent_cells`. Those outside get arbitrary values.
            selection: The flat indices into `fine_cells` to return. None returns all.
        """
        inputs = projected.index_select(1, coarse_rows.flatten())[:, None].movedim(-1, 1)
        # A matrix product, written as a convolution because oneDNN is faster than MKL on AMD processors.
        products = functional.conv2d(inputs, self.fused_weight, stride=(1, BLOCK_CELLS))
        features, cells = products.movedim(1, -1).reshape(len(projected), fine_cells.numel(), -1), fine_cells.flatten()
        if selection is not None:
            features, cells = features.index_select(1, selection), cells[selection]
        return features.add_(self.skip_term.index_select(0, cells.clamp(max=len(self.skip_term) - 1))).relu_()
