"""Dice, surface distance, HU error and uncertainty coverage."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

INTERVAL_COVERAGE = 0.9


@dataclass(frozen=True)
class Agreement:
    """Overlap and surface distances of two masks. The distances are None unless both masks have boundary voxels."""

    dice: float
    surface_mm: float | None
    hausdorff95_mm: float | None
    hausdorff_mm: float | None


@dataclass(frozen=True)
class HuError:
    """Error of a synthetic CT against a reference CT.

    `bias_hu` is synthetic minus reference. `coverage_90` is the fraction of reference values in the 90% interval.
    """

    mae_hu: float
    bias_hu: float
    coverage_90: float


def compute_dice(first: Array, second: Array) -> float:
    """Return the Dice coefficient of two boolean arrays, or 1 if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else 1.0


def compute_agreement(predicted: Volume, reference: Array, inside: Array | None = None) -> Agreement:
    """Compare two boolean masks on one grid, within the optional mask `inside`.

    Distances are between the centres of boundary voxels; the mean and the 95th percentile pool both directions. The
    edge of `inside` or of the image is not a boundary.
    """
    inside = np.broadcast_to(True, reference.shape) if inside is None else inside
    if not (union := (predicted.array | reference) & inside).any():
        return Agreement(1.0, None, None, None)
    box = compute_bounding_box(union, 1)
    masks = [mask[box] & inside[box] for mask in (predicted.array, reference)]
    boundaries = [mask & ~ndimage.binary_erosion(mask | ~inside[box], border_value=1) for mask in masks]
    if not all(boundary.any() for boundary in boundaries):
        return Agreement(compute_dice(*masks), None, None, None)
    predicted_lps, reference_lps = (predicted.grid.to_lps(np.argwhere(boundary)) for boundary in boundaries)
    distances = np.concatenate(
        [
            _compute_nearest_distances(reference_lps, predicted_lps),
            _compute_nearest_distances(predicted_lps, reference_lps),
        ]
    )
    return Agreement(
        compute_dice(*masks), float(distances.mean()), float(np.percentile(distances, 95)), float(distances.max())
    )


def _compute_nearest_distances(points: Array, targets: Array) -> Array:
    return KDTree(targets, balanced_tree=False).query(points, workers=-1)[0]


def compute_hu_error(synthetic: Array, reference: Array, sd: Array) -> HuError:
    """Compare corresponding voxels of `synthetic` and `reference`, in HU.

    `sd` is the standard deviation of a Laplace distribution, whose scale is sd / sqrt(2).
    """
    errors = synthetic.astype(np.float32) - reference
    half_width = sd * float(-np.log(1 - INTERVAL_COVERAGE) / np.sqrt(2))
    coverage = float(np.mean(np.abs(errors) <= half_width))
    return HuError(float(np.abs(errors).mean(dtype=float)), float(errors.mean(dtype=float)), coverage)
