"""Moments of the generator's outputs over dropout samples. No sample is stored."""

from enum import IntEnum
from math import e, log2

import torch
from torch import Tensor

from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.network import (
    CELL_VOXELS,
    LOG_SIGMA_RANGE,
    MATERIAL_CENTRE_HU,
    MATERIAL_SCALE_HU,
    SIGMA_UNIT_HU,
    Generator,
)
from SpineSynthLib.synthesis.outputs import MAX_VOTING_SAMPLES

CLASS_COUNT = len(Anatomy)
LOG2_E = log2(e)
MAX_EXPONENT = 108  # base 2; the sum of eight such powers times HU does not overflow float32


class MomentField(IntEnum):
    """Five mean probabilities, the mean CT, the mean predicted variance, the CT's variance, and the vote bits."""

    DISC = 0
    CANAL = 1
    COLUMN = 2
    VERTEBRA = 3
    SACRUM = 4
    ALEATORIC_VARIANCE = 5
    CT = 6
    EPISTEMIC_VARIANCE = 7
    VOTES = 8


class MomentHead:
    """`Generator.predict_heads` with its scales folded into the weights. exp2 is faster than exp."""

    def __init__(self, generator: Generator, dtype: torch.dtype) -> None:
        head = torch.column_stack([generator.head.weight, generator.get_parameter("head.bias")])
        logits, materials, log_sigma = head.view(-1, CELL_VOXELS, head.shape[1]).split([CLASS_COUNT, 3, 1])
        materials = materials * head.new_tensor(MATERIAL_SCALE_HU).view(3, 1, 1)
        materials[..., -1] += head.new_tensor(MATERIAL_CENTRE_HU)[:, None]
        head = torch.cat([LOG2_E * (logits - logits.mean(dim=0)), materials, 2 * LOG2_E * log_sigma]).flatten(0, 1)
        self.weight, self.bias = head[:, :-1].to(dtype).contiguous(), head[:, -1:].to(dtype).contiguous()

    def compute_moments(self, features: Tensor, sample_indices: range, moments: Tensor) -> None:
        """Fill the (fields, 8 voxels, cells) `moments` from the (samples, cells, channels) `features`."""
        outputs = torch.addmm(self.bias, self.weight, features.flatten(0, 1).T).float()
        outputs = outputs.view(-1, CELL_VOXELS, *features.shape[:2])
        gas, soft, disc, canal, body, arch, sacrum, other_bone = outputs[:CLASS_COUNT].clamp_(max=MAX_EXPONENT).exp2_()
        gas_hu, soft_hu, bone_hu, log_variance = outputs[CLASS_COUNT:]
        vertebra = arch.add_(body)
        soft, bone = soft.add_(disc).add_(canal), other_bone.add_(vertebra).add_(sacrum)
        ct = gas_hu.mul_(gas).addcmul_(soft_hu, soft).addcmul_(bone_hu, bone)
        normaliser = gas.add_(soft).add_(bone).reciprocal_()
        ct.mul_(normaliser)
        outputs[Anatomy.DISC : Anatomy.OTHER_BONE].mul_(normaliser)
        # The rows of `outputs` from DISC on are now in the order of `MomentField`, with the body's in place of COLUMN.
        torch.clamp(log_variance, *(2 * LOG2_E * bound for bound in LOG_SIGMA_RANGE), out=other_bone).exp2_()
        means = outputs[Anatomy.DISC : CLASS_COUNT + 1].sum(dim=2)
        torch.div(means, len(features), out=moments[: MomentField.EPISTEMIC_VARIANCE])
        for field in (MomentField.DISC, MomentField.CANAL, MomentField.SACRUM):
            moments[MomentField.COLUMN] += moments[field]
        moments[MomentField.ALEATORIC_VARIANCE] *= SIGMA_UNIT_HU**2
        squares = ct.sub_(moments[MomentField.CT][:, None]).square_().sum(dim=1)
        torch.div(squares, len(features), out=moments[MomentField.EPISTEMIC_VARIANCE])
        bits = vertebra.new_tensor([2.0**index * (index < MAX_VOTING_SAMPLES) for index in sample_indices])
        moments[MomentField.VOTES] = vertebra.round_().mul_(bits[:, None]).sum(dim=1)


def merge_moments(moments: Tensor, new_moments: Tensor, new_fraction: float) -> None:
    """Merge `new_moments`, whose samples are `new_fraction` of all, into `moments` in place."""
    mean_difference = new_moments[MomentField.CT] - moments[MomentField.CT]
    moments[: MomentField.VOTES].lerp_(new_moments[: MomentField.VOTES], new_fraction)
    moments[MomentField.EPISTEMIC_VARIANCE].add_(mean_difference.square_(), alpha=new_fraction * (1 - new_fraction))
    moments[MomentField.VOTES] += new_moments[MomentField.VOTES]


def extend_votes(moments: Tensor, sample_indices: range) -> None:
    """Add the vote of the mean probability to `moments` for each of `sample_indices`, which were not computed."""
    bits = sum(2**index for index in sample_indices if index < MAX_VOTING_SAMPLES)
    moments[MomentField.VOTES].add_(moments[MomentField.VERTEBRA].round(), alpha=bits)
