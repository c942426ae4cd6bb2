"""The check that a scan's header and polarity agree with its anatomy.

The generator has only seen spines the right way up, with dark air. It finds vertebral bodies in a flipped scan too,
but its probabilities for the arches, which are not symmetric, are then less decisive. Left and right cannot be checked.
"""

from collections.abc import Callable

import numpy as np
import torch

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.network import Generator, pad_to_fit

QUICK_SHAPE_ZYX, THOROUGH_SHAPE_ZYX = (96, 96, 40), (224, 144, 56)
"""The crop that clears most scans, and the one on which a scan can be refused."""
ARCH_OFFSET_MM = 10
QUICK_MARGIN, REFUSAL_MARGIN = 0.025, 0.01
MIN_UPRIGHT_SHARPNESS = 0.76
"""Front-to-back flips score below this, so they need no test above it."""
MIN_REFUSAL_SHARPNESS = 0.55
"""An alternative that scores below this shows no spine either."""
MIN_INVERTED_MEDIAN = 0.45
PRIOR_VOLUME_MM3 = 500
"""Added to a class's volume, so that a few confident voxels do not score high."""
FLIPS = {
    (0,): "head and foot",
    (1,): "front and back",
    (0, 1): "head and foot, and front and back,",
}
SCORED_CLASSES = [Anatomy.ARCH, Anatomy.BODY, Anatomy.DISC, Anatomy.CANAL]


def check_orientation(generator: Generator, mr: Volume, centre: Array, device: Device) -> None:
    """Raise `InputError` if `generator` recognises a spine better in a flipped or inverted copy of `mr`.

    Args:
        generator: On `device`.
        mr: The normalised scan, on an isotropic grid.
        centre: The zyx index of the crops, from `find_column_centre`.
        device: Where to compute.
    """

    def compute_sharpness(image: Array) -> Array:
        return _compute_class_sharpness(generator, image, device)

    samples = [mr.crop(box).array[::4, ::4, ::4].copy() for box in mr.grid.split_into_slabs(multiple=4)]
    if np.median(np.concatenate(samples)) > MIN_INVERTED_MEDIAN:
        crop = _crop_around(mr, centre, THOROUGH_SHAPE_ZYX)
        inverted_sharpness = compute_sharpness((1 - crop).clip(0)).mean()
        if inverted_sharpness > max(compute_sharpness(crop).mean(), MIN_REFUSAL_SHARPNESS):
            raise InputError("The scan's contrast is inverted: air and cortical bone are bright. Export it uninverted.")
    if _find_best_flip(_crop_around(mr, centre, QUICK_SHAPE_ZYX), compute_sharpness, -QUICK_MARGIN) and (
        axes := _find_best_flip(_crop_around(mr, centre, THOROUGH_SHAPE_ZYX), compute_sharpness, REFUSAL_MARGIN)
    ):
        raise InputError(
            f"The orientation in the scan's header contradicts its anatomy: {FLIPS[axes]} are swapped. "
            "Export the scan again, or convert it from the original DICOM."
        )


def _find_best_flip(crop: Array, compute_sharpness: Callable[[Array], Array], margin: float) -> tuple[int, ...] | None:
    """Return the key of `FLIPS` with the sharpest arches, if it exceeds the unflipped `crop` by `margin`."""
    upright = compute_sharpness(crop)[0]
    candidates = list(FLIPS)[: 1 if upright > MIN_UPRIGHT_SHARPNESS else None]
    sharpness, axes = max((compute_sharpness(np.flip(crop, axes))[0], axes) for axes in candidates)
    is_quick = margin < 0
    return axes if sharpness > upright + margin and (is_quick or sharpness > MIN_REFUSAL_SHARPNESS) else None


def find_column_centre(column: Array) -> Array:
    """Return the zyx index of the column at its median height, or the centre of the array if there is none."""
    indices = 4 * np.argwhere(column[::4, ::4, ::4] > 0.5)
    if not len(indices):
        return np.array(column.shape) // 2
    height = np.percentile(indices[:, 0], 60, method="nearest")
    return np.median(indices[np.abs(indices[:, 0] - height) < 20], axis=0).astype(int) + np.array(
        [0, ARCH_OFFSET_MM, 0]
    )


def _crop_around(volume: Volume, centre: Array, shape: tuple[int, ...]) -> Array:
    starts = np.minimum(centre - np.array(shape) // 2, np.subtract(volume.grid.shape_zyx, shape)).clip(0)
    return volume.crop(tuple(map(slice, starts, starts + shape))).array


@torch.inference_mode()
def _compute_class_sharpness(generator: Generator, image: Array, device: Device) -> Array:
    """Return, for each of `SCORED_CLASSES`, its probability averaged with itself as the weight, without dropout."""
    masks = [torch.ones_like(mask) for mask in generator.sample_dropout_masks(1, torch.Generator())]
    with device.autocast():
        features, _ = generator(torch.from_numpy(pad_to_fit(image)).to(device.name)[None, None], masks)
    logits = generator.predict_heads(features[0, ::2, ::2, ::2].flatten(0, 2)).logits[:, 0]
    probabilities = logits.softmax(dim=0)[SCORED_CLASSES]
    return (probabilities.square().sum(dim=1) / (probabilities.sum(dim=1) + PRIOR_VOLUME_MM3 / 4**3)).cpu().numpy()
