"""Compare the soft tissue of synthetic CT from real `dev` MR with that of real `dev` CT of other people.

python -m benchmarks.realism [--data DIRECTORY] [--model FILE]

Both are measured by the same code, from their HU alone, in soft tissue 4 to 30 mm from bone.
"""

from collections import defaultdict

import numpy as np
from scipy import ndimage, stats

from benchmarks.dev_data import read_dev_rows
from SpineSynthLib import pipeline
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import resample_to_working_grid
from SpineSynthLib.imaging.volume import Array

MR_SOURCES = ("spidert1", "spidert2", "zukic")
SOFT_TISSUE_HU = (-200, 130)
BONE_FROM_HU = 300
FAT_BELOW_HU = -30
SAMPLE_COUNT = 100_000


def sample_soft_tissue(ct: Array) -> Array:
    """Return (2, SAMPLE_COUNT): the HU and the gradient in HU/mm, after a blur that suppresses a real CT's noise."""
    smooth = ndimage.gaussian_filter(ct.astype(np.float32), 1)
    is_soft = ndimage.minimum_filter((smooth > SOFT_TISSUE_HU[0]) & (smooth < SOFT_TISSUE_HU[1]), 9)
    region = is_soft & ndimage.maximum_filter(smooth > BONE_FROM_HU, 61)
    values = np.stack([smooth[region], np.linalg.norm(np.gradient(smooth), axis=0)[region]])
    return np.random.default_rng(0).choice(values, SAMPLE_COUNT, axis=1)


def main() -> None:
    data, rows, settings = read_dev_rows(__doc__)
    samples = defaultdict(list)
    for row in rows:
        if row["modality"] == "CT" and row["image"]:
            ct = read_volume(data / row["image"])
            ct = resample_to_working_grid(ct, 1.0)
            samples["real"].append(sample_soft_tissue(ct.array))
        elif row["source"] in MR_SOURCES:
            result = pipeline.process(read_volume(data / row["image"]), settings)
            samples["synthetic"].append(sample_soft_tissue(result.ct.array))
    pooled = {kind: np.concatenate(values, axis=1) for kind, values in samples.items()}
    for kind, (hu, gradient) in pooled.items():
        is_fat = hu < FAT_BELOW_HU
        print(
            f"{kind} ({len(samples[kind])} scans): median HU of fat {np.median(hu[is_fat]):.0f}, of the rest "
            f"{np.median(hu[~is_fat]):.0f}; median gradient {np.median(gradient):.1f} HU/mm"
        )
    for name, real, synthetic in zip(("HU", "gradient"), pooled["real"], pooled["synthetic"], strict=True):
        print(f"Wasserstein distance of {name}: {stats.wasserstein_distance(real, synthetic):.2f}")


if __name__ == "__main__":
    main()
