"""Report the fraction of vertebrae in real full-width `dev` MR that pass four shape checks. No labels are used.

python -m benchmarks.wholeness [--data DIRECTORY] [--model FILE]
"""

from collections import defaultdict

import numpy as np
from scipy import ndimage

from benchmarks.dev_data import read_dev_rows
from SpineSynthLib import pipeline
from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.volume import Array, compute_bounding_box

MIN_CANAL_MM2 = 60


def check_vertebra_shape(vertebra: Array, body: Array, scanned: Array, superior: Array) -> dict[str, bool]:
    """Return the result of each check on 1 mm masks. `superior` is the local zyx direction of the spine."""
    components, _ = ndimage.label(vertebra, np.ones((3, 3, 3)))
    sizes = np.bincount(components.ravel())[1:]
    centre = np.argwhere(body).mean(axis=0)
    posterior = np.array([0.0, 1, 0]) - superior * superior[1]
    posterior /= np.linalg.norm(posterior)
    axes = np.array([posterior, np.cross(superior, posterior)])
    posterior_mm, lateral_mm = (
        np.einsum("i,i...", axis, np.indices(body.shape) - centre[:, None, None, None]) for axis in axes
    )
    posterior_wall_mm, half_width_mm = (
        np.percentile(posterior_mm[body], 97),
        np.percentile(np.abs(lateral_mm[body]), 95),
    )

    def has_pedicle(half: Array) -> bool:
        components, _ = ndimage.label(vertebra & half, np.ones((3, 3, 3)))
        connected = components == np.bincount(components[body & half], minlength=1).argmax()
        return bool((posterior_mm[connected & vertebra & half] > posterior_wall_mm + 8).any())

    def has_transverse(half: Array) -> bool:
        arch = vertebra & half & ~body
        at_edge = arch & ~ndimage.binary_erosion(scanned, np.ones((1, 1, 3)))
        return bool(at_edge.any() or (np.abs(lateral_mm[arch]) > half_width_mm + 3).any())

    axial_projection = np.histogram2d(posterior_mm[vertebra], lateral_mm[vertebra], np.arange(-90, 90, 1.5))[0] > 0
    holes, _ = ndimage.label(ndimage.binary_fill_holes(axial_projection) & ~axial_projection)
    return {
        "one piece": sizes.max() > 0.98 * sizes.sum(),
        "two pedicles": has_pedicle(lateral_mm > 2) and has_pedicle(lateral_mm < -2),
        "open canal in a closed ring": np.bincount(holes.ravel())[1:].max(initial=0) * 1.5**2 > MIN_CANAL_MM2,
        "processes": has_transverse(lateral_mm > 0)
        and has_transverse(lateral_mm < 0)
        and posterior_mm[vertebra].max() > 2.6 * posterior_wall_mm,
    }


def main() -> None:
    data, rows, settings = read_dev_rows(__doc__)
    results = defaultdict(list)
    for row in rows:
        if row["modality"] != "MR" or row["source"] == "spider":
            continue
        result = pipeline.process(read_volume(data / row["image"]), settings)
        labels, bodies, scanned = result.spine.labels.array, result.spine.bodies.array, result.scanned.array
        entries = [entry for entry in result.report["vertebrae"] if 1 < entry["label"] != SACRUM]
        directions = -np.gradient([entry["centre_lps"][::-1] for entry in entries], axis=0)
        border = ~ndimage.binary_erosion(scanned, np.ones((3, 1, 1)))
        for entry, direction in zip(entries, directions, strict=True):
            vertebra = labels == entry["label"]
            box = compute_bounding_box(vertebra, 2)
            body = bodies[box] == entry["label"]
            if body.any() and not border[vertebra].any():
                results[row["source"]].append(
                    check_vertebra_shape(vertebra[box], body, scanned[box], direction / np.linalg.norm(direction))
                )
    for source, rows in {**results, "all": [row for source_rows in results.values() for row in source_rows]}.items():
        fractions = ", ".join(f"{name} {np.mean([row[name] for row in rows]):.2f}" for name in rows[0])
        print(f"{source} ({len(rows)}): {fractions}, all four {np.mean([all(row.values()) for row in rows]):.2f}")


if __name__ == "__main__":
    main()
