"""Sampling of the contrast, acquisition and artefact parameters of a training patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from SpineSynthLib.imaging.normalisation import Normalisation
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner
from SpineSynthLib.training.augmentation.mr_signal import ContrastStyle, TissueContrast, sample_contrast, sample_style
from SpineSynthLib.training.augmentation.spatial import Shape
from SpineSynthLib.training.augmentation.weighted_choice import sample_weighted
from SpineSynthLib.training.data.preprocessing import Pool

SEQUENCE_WEIGHTS = {
    "t2": 0.2,
    "t2_dark_marrow": 0.2,
    "t1": 0.15,
    "t1_red_marrow": 0.05,
    "t1_fatty_marrow": 0.07,
    "water": 0.16,
    "stir": 0.07,
    "gradient_echo": 0.05,
    "dixon_fat": 0.02,
    "opposed_phase": 0.03,
}
CONTRAST_TRANSFER_WEIGHTS = {
    "t1": 0.2,
    "t1_red_marrow": 0.1,
    "water": 0.35,
    "t2_dark_marrow": 0.15,
    "stir": 0.15,
    "gradient_echo": 0.05,
}
THICK_SLICE_PROBABILITIES = {Pool.WHOLE_MR: 0.2, Pool.BODIES_MR: 0.55}
"""Probabilities of simulating thick slices on real MR. Only BODIES_MR has thin slices through the bodies' sides."""
MILD_AXIAL_PROBABILITIES = {Pool.BODIES_MR: 0.6}
"""Probabilities of thick axial slices in a mild augmentation. They hide end plates, and no labelled scan has them."""
MILD_AXIAL_SLICE_MM = (3, 6)


@dataclass(frozen=True)
class IntensityAugmentation:
    """The intensity parameters of one patch. `contrast` simulates the MR; `style` transfers a real MR's contrast.

    `density` multiplies the HU of a CT's bone, `lesion_gain` the signal of marrow lesions, and `marrow_gain` the signal
    of all bone. `band`, `dark_lines`, `ghost`, `void` and `speckle` are the arguments of the artefact functions. The
    output is `gain` * signal ** `power` + `offset`, plus sine terms with the amplitudes `harmonics`, clipped at
    `ceiling`.
    """

    scanner: Scanner
    contrast: TissueContrast | None = None
    style: ContrastStyle | None = None
    density: float = 1.0
    lesion_gain: float = 1.0
    marrow_gain: float = 1.0
    band: tuple[float, float, float] | None = None
    dark_lines: tuple[float, int, float] | None = None
    ghost: tuple[int, int, float] | None = None
    void: tuple[Array, float] | None = None
    speckle: tuple[Array, float, float] | None = None
    power: float = 1.0
    gain: float = 1.0
    offset: float = 0.0
    harmonics: Sequence[float] = (0, 0)
    ceiling: float = Normalisation.ceiling


def sample_mild_augmentation(pool: Pool, rng: np.random.Generator) -> IntensityAugmentation:
    """Return random parameters for real MR of `pool` that keep its contrast, and add no artefact."""
    scanner = Scanner(shading=rng.uniform(0, 0.15), noise=rng.uniform(0, 0.12) ** 2, blur=rng.uniform(-0.08, 0.08))
    if rng.random() < MILD_AXIAL_PROBABILITIES.get(pool, 0):
        slice_mm = rng.uniform(*MILD_AXIAL_SLICE_MM)
        scanner = replace(scanner, slice_axis=0, slice_mm=slice_mm, slice_phase=rng.uniform(0, 0.5))
    return IntensityAugmentation(scanner, power=rng.lognormal(0, 0.12), gain=rng.lognormal(0, 0.15))


def sample_intensity_augmentation(
    pool: Pool, has_arches: bool, shape: Shape, rng: np.random.Generator
) -> IntensityAugmentation:
    """Return random parameters for a patch of `pool`. `has_arches` is whether its case has labelled arches."""

    def sample_event(probability: float) -> bool:
        return rng.random() < probability

    slice_axis = int(rng.choice(3, p=(0.3, 0.08, 0.62)))
    slice_mm = rng.uniform(2.5, 6.5) if slice_axis == 0 else rng.uniform(1.5, 5.2)
    slices = Scanner(slice_axis, slice_mm, slice_phase=rng.uniform(0, 0.5))
    scanner = replace(
        slices, shading=rng.uniform(0, 0.25), noise=rng.uniform(0, 0.16) ** 2, blur=rng.uniform(-0.25, 0.2)
    )
    if pool is Pool.CT_IMAGE:
        axial = replace(scanner, slice_axis=0, slice_mm=max(rng.uniform(0, 3), 1), shading=0.03)
        return IntensityAugmentation(axial, gain=rng.lognormal(0, 0.1))
    transfers_contrast = pool in (Pool.WHOLE_MR, Pool.BODIES_MR) and has_arches and sample_event(0.22)
    if pool.is_simulated:
        scanner = replace(scanner, blur=rng.uniform(0.02, 0.28))
    if not sample_event(0.55 if pool.is_simulated or transfers_contrast else THICK_SLICE_PROBABILITIES.get(pool, 0.1)):
        scanner = replace(scanner, slice_mm=1)
    if sample_event(0.3):
        scanner = replace(scanner, falloff=rng.uniform(0, 1.6) if pool.is_simulated else rng.uniform(-0.6, 1))
    if sample_event(0.15 if pool.is_simulated else 0.06):
        scanner = replace(scanner, noise=rng.uniform(0.025, 0.06))
    contrast, gain = None, rng.lognormal(0, 0.25)
    if pool.is_simulated:
        contrast = sample_contrast(
            sample_weighted(SEQUENCE_WEIGHTS, rng), rng, log_sd=0.5 if sample_event(0.2) else 0.2
        )
        gain = rng.lognormal(-0.1, 0.3) / contrast.reference_signal
    is_saturated = sample_event(0.2 if pool.is_simulated else 0.1)
    axis = int(rng.integers(2))
    line_attenuation, chemical_shift_mm = rng.uniform(0.2, 0.95), rng.uniform(-1, 1)
    if not sample_event(0.6):
        chemical_shift_mm = 0.0
    dark_lines = line_attenuation, 1 - axis, chemical_shift_mm
    return IntensityAugmentation(
        scanner,
        contrast=contrast,
        style=sample_style(sample_weighted(CONTRAST_TRANSFER_WEIGHTS, rng), rng) if transfers_contrast else None,
        density=max(rng.uniform(0.85, 1.45), 1) if pool.has_real_hu else 1,
        lesion_gain=rng.lognormal(0.1, 0.5) if sample_event(0.25) else 1,
        marrow_gain=rng.uniform(0.45, 1.25) if pool.is_real_mr and has_arches and sample_event(0.2) else 1,
        band=(rng.uniform(5, 45), rng.uniform(30, 150), rng.uniform(0.7, 1)) if sample_event(0.1) else None,
        dark_lines=dark_lines if (pool.is_simulated or transfers_contrast) and sample_event(0.65) else None,
        ghost=(axis, int(rng.integers(shape[axis])), rng.uniform(0.05, 0.25)) if sample_event(0.12) else None,
        void=(rng.uniform(0.2, 0.8, 3) * shape, rng.uniform(5, 18)) if sample_event(0.02) else None,
        speckle=(rng.uniform(0, shape), rng.uniform(12, 30), rng.uniform(0.05, 0.4)) if sample_event(0.03) else None,
        power=rng.uniform(0.5, 0.8) if pool is Pool.BODIES_MR and sample_event(0.25) else rng.lognormal(0, 0.15),
        gain=gain * rng.uniform(1, 1.6) if is_saturated else gain,
        harmonics=rng.normal(0, (0.1, 0.06)).tolist() if sample_event(0.25) else (0, 0),
        ceiling=1 if is_saturated else Normalisation.ceiling,
        offset=rng.uniform(0, 0.12) if sample_event(0.1) else -rng.uniform(0, scanner.noise),
    )
