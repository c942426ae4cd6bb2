"""Monte Carlo dropout over a volume, or over the region of it that holds the spine.

The first INITIAL_SAMPLE_COUNT samples cover the region. The rest cover only the cells in which those leave the
outline of the bone undecided.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.synthesis.block_sampler import BLOCK_VOXELS, CONTEXT_COUNT, PROGRESS_STAGE, BlockSampler
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.filters import remove_checkerboard, upsample_linearly
from SpineSynthLib.synthesis.fused_decoder import BLOCK_CELLS
from SpineSynthLib.synthesis.moments import MomentField, extend_votes, merge_moments
from SpineSynthLib.synthesis.network import Generator, pad_to_fit
from SpineSynthLib.synthesis.outputs import AnatomyMaps, InstanceMaps, SynthesisOutput

INITIAL_SAMPLE_COUNT = CONTEXT_COUNT
SAMPLE_GROUP_SIZE = 17
"""The later samples of the default settings fit in one group."""
MIN_SPINE_PROBABILITY = 0.3
MIN_UNDECIDED_PROBABILITY = 0.1
"""A voxel is undecided if its probability of vertebra or of sacrum is further than this from both 0 and 1."""


@dataclass(frozen=True)
class _Blocks:
    """The `corners` of blocks, and the results of `BlockSampler.sample_blocks` for them."""

    corners: Tensor
    moments: Tensor
    offsets: Tensor


@torch.inference_mode()
def synthesize_ct(
    generator: Generator,
    mr: Volume,
    *,
    samples: int,
    seed: int,
    device: Device,
    progress: ProgressCallback = ignore_progress,
    spine_indices: Array | None = None,
) -> SynthesisOutput:
    """Return the moments of `samples` dropout samples of the normalised, isotropic `mr`.

    `spine_indices` are the (n, 3) zyx indices of voxels where the spine is expected. If they are given, the region
    starts from them and grows along the spine that it finds, and the output has a `coverage`.
    """
    generator.move_to_device(device.name)
    padded = torch.from_numpy(pad_to_fit(mr.array)).to(device.name)
    masks, initial_count = draw_sample_masks(generator, samples, seed), min(INITIAL_SAMPLE_COUNT, samples)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        sampler = BlockSampler(generator, padded, masks, device, scale_progress(progress, 0, 0.4))
    is_spine = padded.new_full(_count_blocks(mr.array.shape), spine_indices is None)
    if spine_indices is not None:
        is_spine[(*torch.from_numpy((spine_indices + 2) // BLOCK_VOXELS).to(device.name).T,)] = 1
    progress(PROGRESS_STAGE, 0.4)
    blocks = _sample_region(sampler, is_spine, range(initial_count))
    sample_counts = _add_later_samples(
        sampler, blocks, range(initial_count, samples), scale_progress(progress, 0.6, 0.9)
    )
    levels = sampler.level_probabilities.cpu().numpy()
    del sampler

    blocks.moments[MomentField.EPISTEMIC_VARIANCE].mul_(sample_counts / (sample_counts - 1)).sqrt_()
    blocks.moments[MomentField.ALEATORIC_VARIANCE].sqrt_()
    instance_maps = InstanceMaps(_assemble_offsets(blocks, padded.shape), levels)
    disc, canal, column, vertebra, sacrum, aleatoric, ct, epistemic, votes = _assemble_fields(blocks, mr.array.shape)
    del blocks
    return SynthesisOutput(
        mr.with_array(ct),
        mr.with_array(epistemic),
        mr.with_array(aleatoric),
        AnatomyMaps(vertebra, sacrum, column, disc, canal, votes, instance_maps),
        None if spine_indices is None else _compute_coverage(is_spine, mr.array.shape),
    )


def draw_sample_masks(generator: Generator, sample_count: int, seed: int) -> list[Tensor]:
    """Return dropout masks whose first INITIAL_SAMPLE_COUNT are shifted to a mean of 1 per channel.

    This is moment matching: those few samples keep their variance, and their mean has no first-order sampling error.
    """
    masks = generator.sample_dropout_masks(sample_count, torch.Generator().manual_seed(seed))
    for mask in masks:
        mask[:INITIAL_SAMPLE_COUNT] += 1 - mask[:INITIAL_SAMPLE_COUNT].mean(dim=0)
    return masks


def _count_blocks(shape: Sequence[int]) -> list[int]:
    return [(size + 1) // BLOCK_VOXELS + 1 for size in shape]


def _dilate(blocks: Tensor) -> Tensor:
    """Return the maximum over 3x3x3 blocks. It is separable, so this is several times as fast as `max_pool3d`."""
    for axis, size in enumerate(blocks.shape):
        source, blocks = blocks, blocks.clone()
        for start in (0, 1):
            blocks.narrow(axis, start, size - 1).clamp_(min=source.narrow(axis, 1 - start, size - 1))
    return blocks


def _sample_region(sampler: BlockSampler, is_spine: Tensor, sample_indices: range) -> _Blocks:
    """Sample all blocks within two of those of `is_spine`, and add to `is_spine` where a block predicts spine."""
    is_sampled, parts = torch.zeros_like(is_spine), []
    while len(corners := (_dilate(_dilate(is_spine)) - is_sampled).nonzero()):
        moments, offsets = sampler.sample_blocks(corners, sample_indices)
        parts.append((corners, moments, offsets))
        is_sampled[(*corners.T,)] = 1
        probability = moments[MomentField.COLUMN : MomentField.VERTEBRA + 1].amax(dim=(0, 1))
        is_spine[(*corners[probability.view(-1, BLOCK_CELLS).amax(dim=1) > MIN_SPINE_PROBABILITY].T,)] = 1
    if len(parts) == 1:
        return _Blocks(*parts[0])
    return _Blocks(
        *(torch.cat(tensors, axis) for tensors, axis in zip(zip(*parts, strict=True), (0, 2, 0), strict=True))
    )


def _add_later_samples(sampler: BlockSampler, blocks: _Blocks, later: range, progress: ProgressCallback) -> Tensor:
    """Merge the samples `later` into the undecided cells of `blocks` in place, and return each cell's sample count."""
    sample_counts = blocks.moments.new_full([len(blocks.offsets)], later.start)
    if not later:
        return sample_counts
    bone = blocks.moments[MomentField.VERTEBRA : MomentField.SACRUM + 1].flatten(0, 1)
    is_undecided = (bone - 0.5).abs_().amin(dim=0) < 0.5 - MIN_UNDECIDED_PROBABILITY
    undecided = is_undecided.nonzero()[:, 0]
    moments = blocks.moments.index_select(2, undecided)
    extend_votes(blocks.moments, later)
    for start in range(0, len(later), SAMPLE_GROUP_SIZE):
        progress(PROGRESS_STAGE, start / len(later))
        group = later[start : start + SAMPLE_GROUP_SIZE]
        new_moments = sampler.sample_cells(blocks.corners, is_undecided.view(-1, BLOCK_CELLS), group)
        merge_moments(moments, new_moments, len(group) / group.stop)
    blocks.moments.index_copy_(2, undecided, moments)
    return sample_counts.index_fill_(0, undecided, later.stop)


def _assemble_fields(blocks: _Blocks, shape: Sequence[int]) -> Iterator[Array]:
    """Yield each `MomentField` as a volume of `shape`, with zeros outside `blocks`."""
    canvas = blocks.moments.new_zeros([BLOCK_VOXELS * count for count in _count_blocks(shape)])
    volume = canvas[tuple(slice(2, 2 + size) for size in shape)]
    strides = blocks.corners.new_tensor(canvas.stride())
    steps = (torch.cartesian_prod(*[torch.arange(2, device=canvas.device)] * 3) * strides).sum(dim=1)
    cell_starts = ((BLOCK_VOXELS * blocks.corners * strides).sum(dim=1, keepdim=True) + 2 * steps).flatten()
    for field, by_voxel in zip(MomentField, blocks.moments, strict=True):
        for step, values in zip(steps.tolist(), by_voxel, strict=True):
            canvas.view(-1)[step:].index_copy_(0, cell_starts, values)
        if field is MomentField.VOTES:
            yield volume.int().cpu().numpy().view("uint32")
        else:
            yield remove_checkerboard(volume).cpu().numpy()


def _assemble_offsets(blocks: _Blocks, padded_shape: Sequence[int]) -> Array:
    z, y, x = (size // BLOCK_VOXELS + 1 for size in padded_shape)
    offsets = blocks.offsets.new_zeros(z, 2, y, 2, x, 2, 3)
    offsets.permute(0, 2, 4, 1, 3, 5, 6)[(*blocks.corners.T,)] = blocks.offsets.view(-1, 2, 2, 2, 3)
    return offsets.view(2 * z, 2 * y, 2 * x, 3)[1:-1, 1:-1, 1:-1].contiguous().cpu().numpy()


def _compute_coverage(is_spine: Tensor, shape: Sequence[int]) -> Array:
    """Return weights that fall from 1 at the centres of the blocks next to `is_spine` to 0 one block further."""
    box = tuple(slice(2, 2 + size) for size in shape)
    return upsample_linearly(upsample_linearly(_dilate(is_spine)), box).cpu().numpy()
