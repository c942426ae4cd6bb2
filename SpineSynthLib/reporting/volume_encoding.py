"""The integer encoding of result volumes. Saved scenes and result directories depend on these roles and scales."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from SpineSynthLib.imaging.lazy_volume import map_voxels
from SpineSynthLib.imaging.volume import AIR_HU, PROBABILITY_STEPS, Array, Volume

UINT8_MAX = 255
MAX_NORMALISED_INTENSITY = 1.25


class VolumeEncoding(NamedTuple):
    """A voxel is stored as `value * scale`, rounded and clipped to `dtype`, or as `outside_value` outside the scan."""

    dtype: type[np.integer]
    scale: float = 1
    outside_value: float = 0


VOLUME_ENCODINGS = {
    "ct": VolumeEncoding(np.int16, outside_value=AIR_HU),
    "epistemic": VolumeEncoding(np.int16),
    "aleatoric": VolumeEncoding(np.int16),
    "review": VolumeEncoding(np.uint8, scale=100),
    "source": VolumeEncoding(np.uint8),
    "bone": VolumeEncoding(np.uint8, scale=PROBABILITY_STEPS),
    "scanned": VolumeEncoding(np.uint8),
    "normalised": VolumeEncoding(np.uint8, scale=UINT8_MAX / MAX_NORMALISED_INTENSITY),
}
"""By role. "source" is the synthetic CT in the bone window, which Segment Editor uses as its source volume."""

EXPORTED_ROLES = ("ct", "epistemic", "aleatoric", "bone", "scanned", "normalised")
"""The volumes that an export needs. The others are derived from these."""


def encode_volumes(volumes: Mapping[str, Volume], scanned_mask: Array | None = None) -> dict[str, Volume]:
    """Encode `volumes` by role. `scanned_mask`, if given, is a bool array on their grid, true inside the scan."""
    encoded = {}
    for role, volume in volumes.items():
        array = np.empty(volume.grid.shape_zyx, VOLUME_ENCODINGS[role].dtype)
        slabs = iterate_encoded_slabs(role, volume, scanned_mask)
        for box, slab in zip(volume.grid.split_into_slabs(), slabs, strict=True):
            array[box] = slab
        encoded[role] = volume.with_array(array)
    return encoded


def iterate_encoded_slabs(role: str, volume: Volume, scanned_mask: Array | None = None) -> Iterator[Array]:
    """Yield the values of `encode_volumes` for each slab of `volume`, as float32."""
    dtype, scale, outside_value = VOLUME_ENCODINGS[role]
    limits = np.iinfo(dtype)
    for box in volume.grid.split_into_slabs():
        values = np.multiply(volume.crop(box).array, scale, dtype=np.float32)
        if scanned_mask is not None:
            np.copyto(values, outside_value, where=~scanned_mask[box])
        yield np.rint(values, out=values).clip(limits.min, limits.max, out=values)


def decode_volumes(volumes: Mapping[str, Volume]) -> dict[str, Volume]:
    """Return encoded `volumes` by role as float32 in their original units. Voxels are converted when they are read."""
    return {role: map_voxels(partial(_decode_values, role), volume) for role, volume in volumes.items()}


def _decode_values(role: str, values: Array) -> Array:
    return values / np.float32(VOLUME_ENCODINGS[role].scale)
