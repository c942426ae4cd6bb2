"""Simulation of tissue signal per MR sequence. Tensors are (patches, z, y, x) at 1 mm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.data.tissues import Tissue, is_bone
from SpineSynthLib.training.tensor_ops import blur_patches, broadcast_per_patch, gather_per_patch, sample_smooth_field

# Signal of: muscle, fat, marrow, annulus, nucleus, fluid, cord, ligament, organ, vessel.
SEQUENCES = {
    "t2": (0.14, 0.85, 0.33, 0.08, 0.40, 1.00, 0.33, 0.08, 0.22, 0.08),
    "t2_dark_marrow": (0.09, 0.50, 0.13, 0.05, 0.28, 1.25, 0.40, 0.05, 0.15, 0.05),
    "t1": (0.24, 0.95, 0.44, 0.20, 0.25, 0.11, 0.30, 0.17, 0.32, 0.15),
    "t1_red_marrow": (0.28, 0.95, 0.27, 0.30, 0.34, 0.12, 0.34, 0.20, 0.34, 0.15),
    "t1_fatty_marrow": (0.30, 0.95, 0.68, 0.26, 0.28, 0.15, 0.33, 0.20, 0.34, 0.20),
    "dixon_fat": (0.08, 1.00, 0.55, 0.05, 0.05, 0.04, 0.05, 0.06, 0.08, 0.04),
    "opposed_phase": (0.50, 0.85, 0.14, 0.50, 0.55, 0.25, 0.52, 0.35, 0.55, 0.35),
    "water": (0.62, 0.08, 0.40, 0.72, 0.88, 0.68, 0.75, 0.58, 0.60, 0.55),
    "stir": (0.22, 0.10, 0.15, 0.12, 0.55, 1.00, 0.40, 0.12, 0.30, 0.20),
    "gradient_echo": (0.45, 0.50, 0.18, 0.55, 0.70, 0.85, 0.60, 0.45, 0.45, 0.70),
}
IS_BONE_TISSUE = is_bone(np.array(list(Tissue)))
LESION_CORRELATION_MM = 14


@dataclass(frozen=True)
class TissueContrast:
    """Per `Tissue`: its signal, the signal of its admixture (fat or cortex), and the amplitude of its texture."""

    signal: Array
    admixture_signal: Array
    texture_amplitude: Array
    correlation_mm: float

    @property
    def reference_signal(self) -> float:
        """The approximate signal that normalisation maps to 1: that of fat, muscle, marrow or fluid."""
        return float(
            max(
                self.admixture_signal[Tissue.SOFT],
                *self.signal[[Tissue.SOFT, Tissue.ARCH]],
                0.7 * self.signal[Tissue.FLUID],
            )
        )


@dataclass(frozen=True)
class ContrastStyle:
    """Piecewise linear maps, as (3, tissues) arrays, from T2 `levels` relative to marrow to target `signals`."""

    levels: Array
    signals: Array


def sample_contrast(sequence: str, rng: np.random.Generator, log_sd: float = 0.2) -> TissueContrast:
    """Return the contrast of `sequence`, with each tissue's signal scaled by a lognormal factor of `log_sd`."""
    signals = np.multiply(SEQUENCES[sequence], rng.lognormal(0, log_sd, 10))
    muscle, fat, marrow, annulus, nucleus, fluid, cord, ligament, organ, vessel = signals
    dehydration = min(rng.uniform(0, 4 * log_sd), 1) if sequence.startswith(("t2", "stir")) else 0
    by_tissue = {
        Tissue.AIR: (0, 0),
        Tissue.LUNG: (0.03, 0.3),
        Tissue.SOFT: (muscle, 0.1),
        Tissue.ORGAN: (organ, 0.15),
        Tissue.BOWEL: (organ * rng.lognormal(0, 2 * log_sd), 0.7),
        Tissue.VESSEL: (vessel, 0.3),
        Tissue.LIGAMENT: (ligament, 0.2),
        Tissue.ANNULUS: (annulus, 0.15),
        Tissue.NUCLEUS: (nucleus + dehydration * (annulus - nucleus), 0.2),
        Tissue.FLUID: (fluid, 0.05),
        Tissue.CORD: (cord, 0.05),
        Tissue.ARCH: (marrow * rng.uniform(0.95, 1.3), 0.12),
        Tissue.OTHER_BONE: (marrow * rng.uniform(0.9, 1.35), 0.15),
    }
    signal, texture_amplitude = np.array([by_tissue.get(tissue, (marrow, 0.1)) for tissue in Tissue]).T
    admixture_signal = np.where(IS_BONE_TISSUE, marrow * rng.uniform(0, 0.4), fat)
    return TissueContrast(signal, admixture_signal, texture_amplitude * rng.uniform(0.4, 1.5), rng.uniform(2.5, 9))


def compute_ideal_signal(
    tissue: Tensor, admixture_fraction: Tensor, contrasts: Sequence[TissueContrast], random: torch.Generator
) -> Tensor:
    """Return each voxel's signal before acquisition. All patches use the first contrast's `correlation_mm`."""
    tissue = tissue.long()
    signal = gather_per_patch([contrast.signal for contrast in contrasts], tissue)
    admixture_signal = gather_per_patch([contrast.admixture_signal for contrast in contrasts], tissue)
    amplitude = gather_per_patch([contrast.texture_amplitude for contrast in contrasts], tissue)
    texture = amplitude * sample_smooth_field(admixture_fraction, contrasts[0].correlation_mm, random)
    return signal.lerp(admixture_signal, admixture_fraction) * (1 + texture).clamp(min=0)


def sample_style(sequence: str, rng: np.random.Generator) -> ContrastStyle:
    """Return a random contrast transfer from T2 to `sequence`."""
    muscle, fat, marrow, annulus, _, fluid, cord, *_ = np.multiply(SEQUENCES[sequence], rng.lognormal(0, 0.15, 10))
    curves = np.empty((len(Tissue), 2, 3))
    curves[:] = (0.05, rng.uniform(0.25, 0.5), rng.uniform(1.4, 2.2)), (0.02, muscle, fat)
    curves[IS_BONE_TISSUE] = (0, 1, 3), (0.3 * marrow, marrow, 1.6 * marrow)
    curves[Tissue.ANNULUS] = (0, 1, 2), (0.85 * annulus, 1.05 * annulus, 1.25 * annulus)
    curves[Tissue.FLUID] = (0, 1, 3), (cord, cord, fluid)
    return ContrastStyle(curves[:, 0].T, curves[:, 1].T)


def transfer_contrast(mr: Tensor, tissue: Tensor, styles: Sequence[ContrastStyle]) -> Tensor:
    """Map labelled real T2 patches to the contrast of other sequences, preserving shapes and textures.

    A patch with too little bone to estimate the marrow signal is returned unchanged.
    """
    bone, tissue = tissue >= Tissue.BODY, tissue.long()
    bone_voxels = bone.sum((1, 2, 3), keepdim=True)
    relative = mr / ((mr * bone).sum((1, 2, 3), keepdim=True) / (bone_voxels + 1)).clamp(min=0.02)
    levels = [gather_per_patch([style.levels[knot] for style in styles], tissue) for knot in range(3)]
    transferred = gather_per_patch([style.signals[0] for style in styles], tissue)
    for knot in (1, 2):
        fraction = ((relative - levels[knot - 1]) / (levels[knot] - levels[knot - 1])).clamp(0, 1)
        transferred += fraction * gather_per_patch(
            [style.signals[knot] - style.signals[knot - 1] for style in styles], tissue
        )
    return torch.where(bone_voxels > 500, blur_patches(transferred, 0.2), mr)


def add_dark_lines(mr: Tensor, tissue: Tensor, attenuation: float, shift_axis: int, shift_mm: float) -> Tensor:
    """Widen the dark outline of bone beyond its cortex in one zyx image.

    Cartilage and susceptibility remove the fraction `attenuation` from disc and ligament adjacent to bone. Chemical
    shift displaces water by up to one voxel along `shift_axis`, which widens the line on one side.
    """
    adjacency = (blur_patches((tissue >= Tissue.BODY).float()[None], 0.25)[0] * 4).clamp(max=1)
    mr = mr * (1 - attenuation * adjacency * ((tissue >= Tissue.LIGAMENT) & (tissue <= Tissue.NUCLEUS)))
    water = mr * ((tissue >= Tissue.LIGAMENT) & (tissue < Tissue.BODY))
    return mr + abs(shift_mm) * (water.roll(1 if shift_mm > 0 else -1, shift_axis) - water)


def scale_marrow(mr: Tensor, tissue: Tensor, gains: Sequence[float]) -> Tensor:
    """Multiply the signal of bone by each patch's gain. A child's red marrow is darker than an adult's."""
    interior = (2 * blur_patches((tissue >= Tissue.BODY).float(), 0.33) - 1).clamp(min=0)
    return mr * (1 + interior * (broadcast_per_patch(gains, mr) - 1))


def add_lesions(mr: Tensor, tissue: Tensor, gains: Sequence[float], random: torch.Generator) -> Tensor:
    """Multiply random regions of vertebral body marrow by each patch's gain, like fat, oedema and haemangiomas."""
    lesion = (2 * sample_smooth_field(mr, LESION_CORRELATION_MM, random) - 1).clamp(0, 1) * (tissue == Tissue.BODY)
    return mr * (1 + lesion * (broadcast_per_patch(gains, mr) - 1))
