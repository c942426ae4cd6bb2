import math

import pytest
import torch

from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.network import HeadOutputs
from SpineSynthLib.training.augmentation.patch_builder import NO_LEVEL, Batch
from SpineSynthLib.training.data.tissues import ALL_CLASSES, encode_class_set
from SpineSynthLib.training.losses import BODY_LOGIT_OFFSET, compute_instance_losses, compute_voxel_losses
from SpineSynthLib.training.optimiser import orthogonalise_matrices

EMPTY_BATCH = Batch(*[torch.zeros(1)] * len(Batch._fields))


def compute_cell_losses(allowed, logits=None, skeleton_voxel_count=0):
    """Return the losses of one bone cell at 400 HU, given material outputs of -1000, 0 and 300 HU and sigma 100."""
    if logits is None:
        logits = torch.zeros(8, 8, 1)
        logits[Anatomy.BODY] = -BODY_LOGIT_OFFSET  # The loss then sees equal probabilities.
    heads = HeadOutputs(logits, torch.tensor([-1000.0, 0, 300]).view(3, 1, 1).expand(3, 8, 1), torch.zeros(1, 8, 1))
    allowed, material, hu = (torch.full((8, 1), value) for value in (int(allowed), 2, 400))
    weights = {"weight": torch.ones(1), "hu_weight": torch.ones(1), "has_synthetic_hu": torch.zeros(1)}
    batch = EMPTY_BATCH._replace(allowed=allowed.byte(), material=material, hu=hu, **weights)
    return compute_voxel_losses(heads, batch._replace(is_arch_skeleton=torch.arange(8)[:, None] < skeleton_voxel_count))


def test_voxel_losses_match_worked_example():
    losses = compute_cell_losses(encode_class_set(Anatomy.BODY), skeleton_voxel_count=2)
    vertebra_dice = (2 * 0.25 + 0.003) / (1.25 + 0.003)
    absent_class_dice = 0.003 / (0.125 + 0.003)
    error_hu = 400 - (-1000 / 8 + 300 / 2)
    assert {name: term.item() for name, term in losses.items()} == pytest.approx(
        {
            "anatomy": math.log(8),
            "dice": 0.6 * (1 - vertebra_dice) + (0.35 + 0.1) * (1 - absent_class_dice),
            "skeleton": 2 * 0.75 / (2 + 0.0003 * 8),
            "hu": 100 / 250,
            "sigma": error_hu * 2**0.5 / 100 - math.log(2) / 2,
        },
        rel=1e-4,
    )


def test_instance_losses_match_worked_example():
    offsets = torch.tensor([[0.0] * 3] * 100 + [[math.nan] * 3] * 30)
    batch = EMPTY_BATCH._replace(offsets=offsets, levels=torch.tensor([3] * 5 + [NO_LEVEL] * 7))
    losses = compute_instance_losses(torch.tensor([[10.0, -20, 0]] * 130), torch.zeros(1, 2, 2, 3, 25), batch)
    assert losses["offset"].item() == pytest.approx((0.6 * 10 + 0.2 * 20) / 20 * 100 / 200)
    assert losses["level"].item() == pytest.approx(math.log(25) * 5 / 10)


def test_voxel_losses_are_zero_for_any_allowed_class():
    for predicted_class in (Anatomy.SOFT, Anatomy.ARCH):
        logits = torch.zeros(8, 8, 1)
        logits[predicted_class] = 30
        losses = compute_cell_losses(encode_class_set(Anatomy.SOFT, Anatomy.ARCH), logits, skeleton_voxel_count=8)
        assert sum(losses.values()) == pytest.approx(0, abs=1e-4)


def test_unlabelled_voxel_has_zero_gradient():
    logits = torch.zeros(8, 8, 1, requires_grad=True)
    sum(compute_cell_losses(ALL_CLASSES, logits, skeleton_voxel_count=8).values()).backward()
    assert not logits.grad.any()


def test_orthogonalise_matrices_preserves_singular_vectors_and_sets_values_to_one():
    random = torch.Generator().manual_seed(0)
    gradients = [
        size * torch.randn(rows, 40, generator=random) * torch.arange(1, rows + 1)[:, None]
        for rows, size in ((6, 1e-5), (12, 30))
    ]
    *orthogonalised, zero_result = orthogonalise_matrices([*gradients, torch.zeros(3, 5)])
    for gradient, actual in zip(gradients, orthogonalised, strict=True):
        left, _, right = torch.linalg.svd(gradient, full_matrices=False)
        torch.testing.assert_close(actual, left @ right, atol=1e-3, rtol=0)
    assert not zero_result.any()
