"""Application of intensity parameters to a batch of warped patches."""

from collections.abc import Sequence

import torch

from SpineSynthLib.training.augmentation.intensity_parameters import IntensityAugmentation
from SpineSynthLib.training.augmentation.mr_acquisition import (
    add_ghosting,
    add_saturation_band,
    add_signal_void,
    add_speckle,
    simulate_acquisition,
)
from SpineSynthLib.training.augmentation.mr_signal import (
    add_dark_lines,
    add_lesions,
    compute_ideal_signal,
    scale_marrow,
    transfer_contrast,
)
from SpineSynthLib.training.augmentation.spatial import CaseTensors
from SpineSynthLib.training.data.tissues import Tissue, compute_dense_bone_fraction
from SpineSynthLib.training.tensor_ops import broadcast_per_patch


def apply_intensity_augmentation(
    patches: CaseTensors, augmentations: Sequence[IntensityAugmentation], random: torch.Generator
) -> CaseTensors:
    """Return `patches` with MR simulation or contrast transfer, artefacts and an intensity curve applied.

    `augmentations` lists those with a `contrast` first, then those with a `style`, then the rest.
    """
    mr, tissue, hu = patches.image, patches.tissue, patches.hu.float()
    if contrasts := [patch.contrast for patch in augmentations if patch.contrast]:
        simulated = slice(len(contrasts))
        density = broadcast_per_patch([patch.density for patch in augmentations[simulated]], mr)
        is_denser = (tissue[simulated] >= Tissue.BODY) & (density > 1)
        hu[simulated] = torch.where(is_denser, hu[simulated] * density, hu[simulated])
        admixture_fraction = mr[simulated].maximum(compute_dense_bone_fraction(hu[simulated]) * is_denser)
        mr[simulated] = compute_ideal_signal(tissue[simulated], admixture_fraction, contrasts, random)
    if styles := [patch.style for patch in augmentations if patch.style]:
        transferred = slice(len(contrasts), len(contrasts) + len(styles))
        mr[transferred] = transfer_contrast(mr[transferred], tissue[transferred], styles)
    mr = add_lesions(mr, tissue, [patch.lesion_gain for patch in augmentations], random)
    mr = scale_marrow(mr, tissue, [patch.marrow_gain for patch in augmentations])
    for index, patch in enumerate(augmentations):
        if patch.band:
            mr[index] = add_saturation_band(mr[index], tissue[index] >= Tissue.ANNULUS, *patch.band)
        if patch.dark_lines:
            mr[index] = add_dark_lines(mr[index], tissue[index], *patch.dark_lines)
        if patch.ghost:
            mr[index] = add_ghosting(mr[index], *patch.ghost)
        if patch.void:
            mr[index] = add_signal_void(mr[index], *patch.void)
        if patch.speckle:
            mr[index] = add_speckle(mr[index], *patch.speckle, random)
    mr = simulate_acquisition(mr, [patch.scanner for patch in augmentations], random)
    mr = mr ** broadcast_per_patch([patch.power for patch in augmentations], mr)
    gain = broadcast_per_patch([patch.gain for patch in augmentations], mr)
    mr = gain * mr + broadcast_per_patch([patch.offset for patch in augmentations], mr)
    angle = torch.pi * mr.clamp(0, 1)
    for order, amplitudes in enumerate(zip(*(patch.harmonics for patch in augmentations), strict=True), start=1):
        mr = mr.addcmul(broadcast_per_patch(amplitudes, mr), (order * angle).sin())
    mr = mr.clamp(min=0).minimum(broadcast_per_patch([patch.ceiling for patch in augmentations], mr))
    return patches._replace(image=mr.contiguous(), hu=hu)
