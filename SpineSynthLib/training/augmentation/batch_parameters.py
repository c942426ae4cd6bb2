"""Sampling of the patch shape and the cases of each training batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from SpineSynthLib.anatomy.levels import T1
from SpineSynthLib.synthesis.network import SIZE_MULTIPLE_ZYX
from SpineSynthLib.training.augmentation.patch_parameters import (
    MAX_SLAB_WIDTH_MM,
    MIN_TRUNK_WIDTH_MM,
    PatchParameters,
    sample_patch_parameters,
)
from SpineSynthLib.training.augmentation.spatial import Shape
from SpineSynthLib.training.augmentation.weighted_choice import sample_weighted
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.data.preprocessing import Pool
from SpineSynthLib.training.data.tissues import Tissue
from SpineSynthLib.training.distributed import ProcessGroup

THIN_STEP_INTERVAL = 3
"""Each step has a batch of wide patches. At this interval it also has one of thin sagittal patches, which show slabs
and long stretches of the spine. They lack the lateral context of an arch, so they get the smaller share."""
# The shapes vary, so that the network cannot infer anatomy from the distance to a patch's border.
THIN_SHAPES = ((96, 96, 16), (176, 96, 8), (64, 192, 16), (96, 80, 24))
WIDE_SHAPES = ((64, 80, 40), (48, 64, 64), (112, 80, 32), (48, 128, 32))
THIN_POOL_WEIGHTS = {
    Pool.WHOLE_MR: 50,
    Pool.BODIES_MR: 13,
    Pool.WATER_MR: 5,
    Pool.UNLABELLED_MR: 7,
    Pool.CT: 7,
    Pool.UNLABELLED_CT: 6,
    Pool.CT_IMAGE: 1,
    Pool.MASKS: 12,
    Pool.PHANTOM: 3,
}
WIDE_POOL_WEIGHTS = {
    Pool.WHOLE_MR: 108,
    Pool.BODIES_MR: 28,
    Pool.WATER_MR: 10,
    Pool.UNLABELLED_MR: 13,
    Pool.CT: 6,
    Pool.UNLABELLED_CT: 4,
    Pool.CT_IMAGE: 2,
    Pool.MASKS: 38,
    Pool.PHANTOM: 1,
}


@dataclass(frozen=True)
class BatchParameters:
    shape: Shape
    patches: Sequence[PatchParameters]
    seed: int


class BatchParameterDataset(torch.utils.data.Dataset[list[BatchParameters]]):
    """Per step: the parameters of its batches, the wide one last. They depend only on seed, step and rank."""

    def __init__(
        self,
        pools: Mapping[Pool, Sequence[Case]],
        patch_count: int,
        scale: float,
        seed: int,
        process_group: ProcessGroup,
    ) -> None:
        self.pools, self.patch_count, self.seed, self.process_group = pools, patch_count, seed, process_group
        self.thin_shapes = [scale_shape(shape, (scale, scale, 1)) for shape in THIN_SHAPES]
        self.wide_shapes = [scale_shape(shape, (scale, scale, scale)) for shape in WIDE_SHAPES]
        self.case_weights = {
            is_wide: {
                pool: np.array([_get_case_weight(case, is_wide) for case in cases]) for pool, cases in pools.items()
            }
            for is_wide in (False, True)
        }

    def __getitem__(self, step: int) -> list[BatchParameters]:
        shared_rng = np.random.default_rng([self.seed, step])
        rng = np.random.default_rng([self.seed, step, 1 + self.process_group.rank])
        batches = []
        for is_wide, shapes, pool_weights in (
            (False, self.thin_shapes, THIN_POOL_WEIGHTS),
            (True, self.wide_shapes, WIDE_POOL_WEIGHTS),
        ):
            if not is_wide and step % THIN_STEP_INTERVAL:
                continue
            shape, case_weights = shapes[shared_rng.integers(len(shapes))], self.case_weights[is_wide]
            available_weights = {pool: pool_weights[pool] * min(case_weights[pool].max(), 1) for pool in self.pools}
            patches = []
            for _ in range(self.patch_count):
                pool = sample_weighted(available_weights, rng)
                case_index = sample_weighted(dict(enumerate(case_weights[pool])), rng)
                patches.append(sample_patch_parameters(pool, case_index, self.pools[pool][case_index], shape, rng))
            batches.append(BatchParameters(shape, patches, int(rng.integers(2**62))))
        return batches


def _get_case_weight(case: Case, is_wide_batch: bool) -> float:
    """Return the sampling weight of `case` in its pool. Slabs fill only thin patches; necks and pelves are scarce."""
    if case.tissue.shape[2] < MAX_SLAB_WIDTH_MM:
        return 1e-6 if is_wide_batch else 1
    if is_wide_batch and case.tissue.shape[2] >= MIN_TRUNK_WIDTH_MM and Tissue.SACRUM in case.anchors:
        return 6
    return 2 if np.isfinite(case.centres[1:T1]).any() else 1


def scale_shape(shape: Shape, factors: tuple[float, float, float]) -> Shape:
    """Return `shape` times `factors`, rounded to a positive multiple of SIZE_MULTIPLE_ZYX."""
    z, y, x = (
        (np.rint(np.multiply(shape, factors) / SIZE_MULTIPLE_ZYX).clip(1) * SIZE_MULTIPLE_ZYX).astype(int).tolist()
    )
    return z, y, x
