"""The constraint that gas gives no MR signal. The generator can take a large, uniform mass for lung."""

import numpy as np

from SpineSynthLib.imaging.volume import Array, Box, Volume

MAX_GAS_HU = -500
MIN_FAT_HU = -125
SIGNAL_RAMP = (0.15, 0.27)
"""Normalised MR above the noise floor: a voxel may be gas below the first value, and is tissue above the second."""
NOISE_SAMPLE = np.s_[::4, ::2, ::2]
"""The voxels of each slab from which the noise floor is estimated."""


def remove_bright_gas_in_place(ct: Volume, mr: Volume, scanned: Volume) -> None:
    """Raise `ct` to MIN_FAT_HU where the normalised `mr` is too bright for gas. `scanned` is the field of view."""

    def sample_noise(slab: Box) -> Array:
        hu, signal, is_scanned = (volume.crop(slab).array[NOISE_SAMPLE] for volume in (ct, mr, scanned))
        return signal[(hu < MAX_GAS_HU) & is_scanned]

    noise = np.concatenate([*map(sample_noise, ct.grid.split_into_slabs())])
    if not noise.size:
        return
    low, high = np.add(SIGNAL_RAMP, np.percentile(noise, 25, overwrite_input=True)).tolist()

    def raise_bright_voxels(values: Array, box: Box) -> None:
        mr_values = mr.crop(box).array
        selected = np.flatnonzero((values < MIN_FAT_HU) & (mr_values > low))
        hu, signal = values.take(selected), mr_values.flat[selected]
        values.put(selected, hu + (MIN_FAT_HU - hu) * ((signal - low) / (high - low)).clip(max=1))

    ct.update_voxels(raise_bright_voxels)
