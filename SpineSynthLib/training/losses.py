"""Supervised losses for partial labels."""

import torch
from torch import Tensor
from torch.nn import functional

from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.device import copy_to_device
from SpineSynthLib.synthesis.network import MATERIAL_SCALE_HU, OFFSET_UNIT_MM, SIGMA_UNIT_HU, HeadOutputs
from SpineSynthLib.training.augmentation.patch_builder import NO_LEVEL, Batch

EPSILON = 1e-7
LOSS_WEIGHTS = {"anatomy": 1.0, "dice": 0.8, "skeleton": 0.07, "hu": 0.8, "sigma": 0.02, "offset": 0.2, "level": 0.04}
DICE_WEIGHTS = {
    (Anatomy.BODY, Anatomy.ARCH): 0.6,
    (Anatomy.ARCH, Anatomy.ARCH): 0.35,
    (Anatomy.OTHER_BONE, Anatomy.OTHER_BONE): 0.1,
}
"""Weights of the Dice terms, keyed by the first and last class of each class range."""
SKELETON_SMOOTHING = 0.0003
"""Added to the skeleton's fraction of a batch, to limit the gradient of a batch with few skeleton voxels."""
BODY_LOGIT_OFFSET = 0.4
"""Added to the body's logit in the loss only, so the network learns a logit that is lower by as much.

Without it, on real thick T1 slices, bodies extend into the fat beside their waist.
"""
SYNTHETIC_HU_ERROR = (30.0, 22.0, 70.0)
"""Per material, the typical deviation of real CT from HU that are derived from labels."""


def compute_voxel_losses(heads: HeadOutputs, batch: Batch) -> dict[str, Tensor]:
    """Return the unweighted voxel losses.

    anatomy: negative log probability of the voxel's set of allowed classes.
    dice: 1 - soft Dice of vertebrae, of arches, and of ribs and pelvis, where the labels determine membership.
    skeleton: 1 - soft recall of the arches' skeleton. Dice barely changes with a gap in a thin lamina; this term does.
    hu: L1 error of the output for the voxel's reference material, in units of MATERIAL_SCALE_HU.
    sigma: Laplace negative log likelihood of the CT's error, |error| / b + log b, where sigma = b * sqrt(2).
    """
    shifts = torch.arange(len(Anatomy), dtype=torch.uint8, device=batch.allowed.device)[:, None, None]
    allowed = (batch.allowed >> shifts & 1).float()
    allowed_count = allowed.sum(dim=0)
    weight = batch.weight * (allowed_count < len(Anatomy))
    hu_weight = batch.weight * batch.hu_weight * (allowed_count == 1)
    probabilities = (heads.logits + (shifts == Anatomy.BODY) * BODY_LOGIT_OFFSET).softmax(dim=0)

    def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values * weights).sum() / (weights.sum() + EPSILON)

    def compute_dice_loss(classes: slice) -> Tensor:
        allowed_in_range = allowed[classes].sum(dim=0)
        reference = allowed_in_range == allowed_count
        dice_weight = weight * (reference | (allowed_in_range == 0))
        predicted = probabilities[classes].sum(dim=0) * dice_weight
        smoothing = 0.003 * weight.sum() + EPSILON
        return 1 - (2 * (predicted * reference).sum() + smoothing) / (
            predicted.sum() + (dice_weight * reference).sum() + smoothing
        )

    vertebra_classes = slice(Anatomy.BODY, Anatomy.ARCH + 1)
    skeleton_weight = weight * batch.is_arch_skeleton * (allowed[vertebra_classes].sum(dim=0) == allowed_count)
    skeleton_errors = (1 - probabilities[vertebra_classes].sum(dim=0)) * skeleton_weight
    predicted_hu = heads.material_hu.gather(0, batch.material[None])[0]
    error_hu = (heads.compute_hu(probabilities) - batch.hu).detach()
    error_hu = error_hu.hypot(copy_to_device(SYNTHETIC_HU_ERROR, error_hu)[batch.material] * batch.has_synthetic_hu)
    scale = heads.compute_sigma_hu() / 2**0.5
    return {
        "anatomy": compute_weighted_mean(-((probabilities * allowed).sum(dim=0) + EPSILON).log(), weight),
        "dice": torch.stack(
            [factor * compute_dice_loss(slice(first, last + 1)) for (first, last), factor in DICE_WEIGHTS.items()]
        ).sum(),
        "skeleton": skeleton_errors.sum() / (skeleton_weight.sum() + SKELETON_SMOOTHING * weight.sum() + EPSILON),
        "hu": compute_weighted_mean(
            (predicted_hu - batch.hu).abs() / copy_to_device(MATERIAL_SCALE_HU, predicted_hu)[batch.material], hu_weight
        ),
        "sigma": compute_weighted_mean(error_hu / scale + (scale / SIGMA_UNIT_HU).log(), hu_weight),
    }


def compute_instance_losses(offsets_mm: Tensor, level_logits: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the L1 loss of the offsets to body centres, weighted most along z, and the levels' cross entropy."""
    has_target = batch.offsets[:, 0].isfinite()
    residuals_mm = ((offsets_mm - batch.offsets.nan_to_num()).abs() * copy_to_device([0.6, 0.2, 0.2], offsets_mm)).sum(
        dim=1
    )
    cross_entropy = functional.cross_entropy(level_logits.flatten(0, 3), batch.levels.flatten(), reduction="sum")
    return {
        "offset": (residuals_mm * has_target).sum() / OFFSET_UNIT_MM / (has_target.sum() + 100),
        "level": cross_entropy / ((batch.levels != NO_LEVEL).sum() + 5),
    }
