"""Construction of training batches from their parameters, on the training device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.synthesis.anatomy_classes import LEVEL_CLASS_COUNT, MATERIAL_BY_CLASS, Anatomy
from SpineSynthLib.synthesis.device import copy_to_device
from SpineSynthLib.synthesis.network import to_cells
from SpineSynthLib.training.augmentation.batch_parameters import BatchParameters
from SpineSynthLib.training.augmentation.intensity_augmentation import apply_intensity_augmentation
from SpineSynthLib.training.augmentation.patch_parameters import PatchParameters
from SpineSynthLib.training.augmentation.spatial import CaseTensors, extract_patches, interpolate_knots
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.preprocessing import Pool
from SpineSynthLib.training.data.tissues import (
    ALL_CLASSES,
    ANATOMY_BY_TISSUE,
    Tissue,
    encode_class_set,
)
from SpineSynthLib.training.tensor_ops import broadcast_per_patch, find_skeleton

SAMPLED_CELL_FRACTION = 0.2
BOUNDARY_SAMPLING_WEIGHT = 8
INTERIOR_CELL_WEIGHT = 4.0
NO_LEVEL = -100
LEVEL_CLASS_BY_LABEL = np.full(256, NO_LEVEL)
LEVEL_CLASS_BY_LABEL[1:29] = [*range(24), 23, LEVEL_CLASS_COUNT - 1, NO_LEVEL, 18]  # L6 counts as L5, and T13 as T12
MATERIAL_BY_TISSUE = np.array(MATERIAL_BY_CLASS)[ANATOMY_BY_TISSUE]
HU_WEIGHTS = dict.fromkeys(Pool, 0.25) | {
    Pool.CT: 1.0,
    Pool.UNLABELLED_CT: 1.0,
    Pool.CT_IMAGE: 0.0,
    Pool.MASKS: 0.15,
    Pool.PHANTOM: 0.15,
}
"""Weights of the HU losses. Real MR has only label-derived HU; on simulated MR these count less than real CT."""


class Batch(NamedTuple):
    """MR (patches, 1, z, y, x), and (8, cells) targets for the sampled `cells` of all patches.

    is_arch_skeleton: whether the voxel is on the skeleton of a vertebra, in its arch.
    has_synthetic_hu: whether the cell's HU are derived from labels rather than from a CT.
    offsets: (cells, 3) mm to the body centre; NaN for a cell without a known vertebra.
    levels: level classes at stride 8.
    """

    mr: Tensor
    cells: Tensor
    weight: Tensor
    allowed: Tensor
    is_arch_skeleton: Tensor
    material: Tensor
    hu: Tensor
    hu_weight: Tensor
    has_synthetic_hu: Tensor
    offsets: Tensor
    levels: Tensor


class PatchBuilder:
    """Builds batches on `device`. Caches up to `free_bytes` of cases there, and copies the others on each use."""

    def __init__(self, pools: Mapping[Pool, Sequence[Case]], device: str, free_bytes: float) -> None:
        self.pools, self.device, self.free_bytes = pools, device, free_bytes
        self.cache: dict[tuple[Pool, int], CaseTensors] = {}

    def build_batch(self, batch_parameters: BatchParameters) -> Batch:
        random = torch.Generator(self.device).manual_seed(batch_parameters.seed)
        patch_parameters = sorted(
            batch_parameters.patches,
            key=lambda patch: (patch.intensity.contrast is None, patch.intensity.style is None),
        )
        return make_batch(self.render_patches(patch_parameters, batch_parameters, random), patch_parameters, random)

    def render_patches(
        self, patch_parameters: Sequence[PatchParameters], batch_parameters: BatchParameters, random: torch.Generator
    ) -> CaseTensors:
        """Return warped patches whose `image` is the network's input.

        `patch_parameters` lists simulated patches first, then those with contrast transfer, then the rest.
        """
        cases = [self._get_case_tensors(patch.pool, patch.case_index) for patch in patch_parameters]
        knots = copy_to_device(np.stack([patch.knots for patch in patch_parameters]), cases[0].image)
        patches = extract_patches(cases, interpolate_knots(knots, batch_parameters.shape))
        return apply_intensity_augmentation(patches, [patch.intensity for patch in patch_parameters], random)

    def _get_case_tensors(self, pool: Pool, case_index: int) -> CaseTensors:
        tensors = self.cache.get((pool, case_index))
        if tensors is None:
            tensors = CaseTensors.from_case(self.pools[pool][case_index], self.device)
            self.free_bytes -= sum(tensor.nbytes for tensor in tensors)
            if self.free_bytes >= 0:
                self.cache[pool, case_index] = tensors
        return tensors


def make_batch(patches: CaseTensors, patch_parameters: Sequence[PatchParameters], random: torch.Generator) -> Batch:
    """Return targets for a weighted sample of cells that favours class boundaries, which is cheaper than all cells."""
    patch_count, z, y, x = patches.image.shape
    is_arch = patches.tissue == Tissue.ARCH
    is_arch_skeleton = find_skeleton(is_arch | (patches.tissue == Tissue.BODY)) & is_arch
    allowed, tissue, hu, voxel_labels, is_arch_skeleton = (
        to_cells(tensor.flatten(0, 1))
        for tensor in (patches.allowed, patches.tissue, patches.hu, patches.vertebrae, is_arch_skeleton)
    )
    boundary = (allowed != allowed[0]).any(dim=0)
    cells = _sample_cells(
        torch.where(boundary, BOUNDARY_SAMPLING_WEIGHT, (allowed[0] != int(ALL_CLASSES)).long()), random
    )
    patch_indices = cells // (len(boundary) // patch_count)
    cell_zyx = torch.stack([cells // (y * x // 4) % (z // 2), cells // (x // 2) % (y // 2), cells % (x // 2)], dim=1)
    cell_labels = torch.where(voxel_labels[0] > 0, voxel_labels[0], voxel_labels[-1])[cells].long()
    stride_8 = np.s_[:, 4::8, 4::8, 4::8]
    levels = torch.where(
        patches.allowed[stride_8] == int(encode_class_set(Anatomy.SACRUM)), SACRUM, patches.vertebrae[stride_8]
    )
    return Batch(
        mr=patches.image[:, None],
        cells=cells,
        weight=torch.where(boundary[cells], 1.0, INTERIOR_CELL_WEIGHT),
        allowed=allowed[:, cells],
        is_arch_skeleton=is_arch_skeleton[:, cells],
        material=copy_to_device(MATERIAL_BY_TISSUE, cells)[tissue[:, cells].long()],
        hu=hu[:, cells],
        hu_weight=broadcast_per_patch([HU_WEIGHTS[patch.pool] for patch in patch_parameters], cells).flatten()[
            patch_indices
        ],
        has_synthetic_hu=copy_to_device(np.array([not patch.pool.has_real_hu for patch in patch_parameters]), cells)[
            patch_indices
        ],
        offsets=copy_to_device(np.stack([patch.centres for patch in patch_parameters]), cells)[
            patch_indices, cell_labels
        ]
        - (2 * cell_zyx + 0.5),
        levels=copy_to_device(LEVEL_CLASS_BY_LABEL, cells)[levels.long()],
    )


def _sample_cells(weights: Tensor, random: torch.Generator) -> Tensor:
    """Return a stratified sample of indices proportional to `weights`. Its fixed size avoids a device sync."""
    count, cumulative = int(SAMPLED_CELL_FRACTION * len(weights)), weights.cumsum(0)
    jitter = torch.rand(count, generator=random, device=weights.device, dtype=torch.float64)
    thresholds = (torch.arange(count, device=weights.device) + jitter) * cumulative[-1] / count
    return torch.searchsorted(cumulative, thresholds.long(), right=True).clamp(max=len(weights) - 1)
