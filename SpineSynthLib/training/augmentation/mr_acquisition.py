"""Simulation of MR acquisition and artefacts. Tensors are (patches, z, y, x) at 1 mm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.augmentation.mr_signal import compute_ideal_signal, sample_contrast
from SpineSynthLib.training.data.case import Case
from SpineSynthLib.training.tensor_ops import blur_patches, broadcast_per_patch, sample_noise, sample_smooth_field

SHADING_CORRELATION_MM = 70


@dataclass(frozen=True)
class Scanner:
    """Acquisition parameters.

    slice_axis: the slice normal, as an index into zyx.
    shading: standard deviation of the log gain.
    noise: standard deviation of the noise, in units of signal.
    blur: the `tap` of `blur_patches`.
    falloff: decrease of the log gain per 100 mm anteriorly, away from the spine coil.
    slice_phase: offset of the first slice before the first voxel, as a fraction of `slice_mm`.
    """

    slice_axis: int = 2
    slice_mm: float = 1.0
    shading: float = 0.1
    noise: float = 0.015
    blur: float = 0.15
    falloff: float = 0.0
    slice_phase: float = 0.25


def simulate_mr(case: Case, sequence: str, scanner: Scanner, seed: int, spread: float) -> Array:
    """Return a simulated MR of the whole `case`. `spread` is the `log_sd` of `sample_contrast`."""
    contrast = sample_contrast(sequence, np.random.default_rng(seed), spread)
    random = torch.Generator().manual_seed(seed)
    signal = compute_ideal_signal(
        torch.from_numpy(case.tissue)[None], torch.from_numpy(case.image)[None], [contrast], random
    )
    return simulate_acquisition(signal, [scanner], random)[0].contiguous().numpy()


def simulate_acquisition(signal: Tensor, scanners: Sequence[Scanner], random: torch.Generator) -> Tensor:
    """Apply blur, coil shading and Rician noise, and average thick slices and interpolate them back to 1 mm."""
    posterior_mm = torch.arange(signal.shape[2], device=signal.device)[:, None] - signal.shape[2] / 2
    shading = broadcast_per_patch([scanner.shading for scanner in scanners], signal)
    log_gain = shading * sample_smooth_field(signal, SHADING_CORRELATION_MM, random)
    log_gain += broadcast_per_patch([scanner.falloff / 100 for scanner in scanners], signal) * posterior_mm
    taps = broadcast_per_patch([scanner.blur for scanner in scanners], signal)
    signal = blur_patches(signal, taps).clamp(min=0) * log_gain.exp()
    thick_axes = sorted({scanner.slice_axis for scanner in scanners if scanner.slice_mm > 1})
    slice_matrices = {axis: _make_slice_matrices(signal, scanners, axis) for axis in thick_axes}
    for axis, (average, _) in slice_matrices.items():
        signal = _multiply_along_axis(signal, axis, average)
    # The magnitude of a complex signal; the imaginary noise enters by its mean square.
    sigma = broadcast_per_patch([scanner.noise for scanner in scanners], signal)
    signal = (signal + sigma * sample_noise(signal.shape, signal, random)).hypot(sigma)
    for axis, (_, interpolation) in slice_matrices.items():
        signal = _multiply_along_axis(signal, axis, interpolation)
    return signal


def _make_slice_matrices(signal: Tensor, scanners: Sequence[Scanner], axis: int) -> tuple[Tensor, Tensor]:
    """Return per-patch matrices from voxels to slices and back. Unused slices lie past the end of `axis`."""
    settings = [
        (scanner.slice_mm, scanner.slice_phase) if scanner.slice_axis == axis and scanner.slice_mm > 1 else (1, 0)
        for scanner in scanners
    ]
    slice_mm, phase = (broadcast_per_patch(values, signal)[:, 0] for values in zip(*settings, strict=True))
    positions = torch.arange(signal.shape[1 + axis], device=signal.device)
    centres = (positions[:, None] - phase) * slice_mm
    average = (slice_mm / 2 + 0.5 - (positions - centres.clamp(0, len(positions) - 1)).abs()).clamp(0, 1)
    interpolation = (1 - (positions - centres).abs() / slice_mm).clamp(min=0)
    return average / average.sum(2, keepdim=True), (interpolation / interpolation.sum(1, keepdim=True)).mT


def _multiply_along_axis(patches: Tensor, axis: int, matrices: Tensor) -> Tensor:
    """Multiply each patch along the zyx `axis` by its matrix."""
    lines = patches.movedim(1 + axis, 1)
    return (matrices @ lines.flatten(2)).view(lines.shape).movedim(1, 1 + axis)


def add_signal_void(mr: Tensor, centre_zyx: ArrayLike, radius_mm: float) -> Tensor:
    """Add a metal artefact to one zyx image: a spherical signal void with signal pile-up on its superior rim."""
    is_superior, distance_mm = _compute_sphere_distance(mr, centre_zyx, radius_mm)
    return mr * (distance_mm / 2).clamp(0, 1) * (1 + is_superior * (1 - (distance_mm - 2).abs() / 2).clamp(min=0))


def add_speckle(mr: Tensor, centre_zyx: ArrayLike, radius_mm: float, sigma: float, random: torch.Generator) -> Tensor:
    """Add noise of standard deviation `sigma` within a sphere of one zyx image, as parallel imaging does."""
    return (
        mr + sigma * sample_noise(mr.shape, mr, random) * (_compute_sphere_distance(mr, centre_zyx, radius_mm)[1] < 0)
    ).abs()


def _compute_sphere_distance(mr: Tensor, centre_zyx: ArrayLike, radius_mm: float) -> tuple[Tensor, Tensor]:
    """Return whether each voxel is superior to the centre, and its signed distance in mm from the sphere."""
    spans = zip(mr.shape, np.asarray(centre_zyx).tolist(), strict=True)
    z, y, x = (torch.arange(size, device=mr.device) - centre for size, centre in spans)
    return z[:, None, None] > 0, (z[:, None, None] ** 2 + y[:, None] ** 2 + x**2).sqrt() - radius_mm


def add_saturation_band(mr: Tensor, spine: Tensor, gap_mm: float, width_mm: float, strength: float) -> Tensor:
    """Suppress the fraction `strength` of one zyx image's signal in a slab `gap_mm` anterior to the `spine` mask."""
    anterior_mm = spine.any(dim=2).any(dim=0).byte().argmax() - torch.arange(mr.shape[1], device=mr.device)
    inside = ((anterior_mm - gap_mm).minimum(gap_mm + width_mm - anterior_mm) / 6).clamp(0, 1)
    return mr * (1 - strength * inside[:, None])


def add_ghosting(mr: Tensor, axis: int, shift_mm: int, strength: float) -> Tensor:
    """Add a motion ghost to one zyx image: a faint, smeared copy shifted along the phase-encoding `axis`."""
    return mr.hypot(strength / 2 * (mr.roll(shift_mm, axis) + mr.roll(shift_mm + 3, axis)))
