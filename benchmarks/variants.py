"""Write altered copies of `dev` scans as a data directory, to be scored like the originals.

python -m benchmarks.variants OUTPUT_DIRECTORY [--data DIRECTORY]

`small` is the full-width T2 scans at 0.6 of their spacing. `axial` is the `chu` scans averaged to 5 mm axial slices.
"""

import argparse
import csv
from pathlib import Path

import SimpleITK as sitk

SMALL_SCALE = 0.6
AXIAL_SLICE_MM = 5


def scale_spacing(image: sitk.Image) -> sitk.Image:
    scaled = sitk.Image(image)
    scaled.SetSpacing([SMALL_SCALE * spacing for spacing in image.GetSpacing()])
    return scaled


def average_axial_slices(image: sitk.Image) -> sitk.Image:
    oriented = sitk.Cast(sitk.DICOMOrient(image, "LPS"), sitk.sitkFloat32)
    return sitk.BinShrink(oriented, [1, 1, round(AXIAL_SLICE_MM / oriented.GetSpacing()[2])])


VARIANTS = {"spidert2": ("small", scale_spacing, scale_spacing), "chu": ("axial", average_axial_slices, sitk.Image)}
"""By source: the variant's name, and the functions that alter its image and its labels."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    rows = csv.DictReader((args.data / "manifest.csv").read_text(encoding="utf-8").splitlines())
    with (args.output_directory / "manifest.csv").open("w", encoding="utf-8", newline="") as manifest:
        writer = csv.DictWriter(manifest, rows.fieldnames or [])
        writer.writeheader()
        for row in rows:
            if row["split"] == "dev" and row["source"] in VARIANTS:
                name, *alterations = VARIANTS[row["source"]]
                for column, alter in zip(("image", "labels"), alterations, strict=True):
                    altered = alter(sitk.ReadImage(args.data / row[column]))
                    row[column] = f"{name}_{Path(row[column]).name}"
                    sitk.WriteImage(altered, args.output_directory / row[column])
                writer.writerow(row | {"source": name})


if __name__ == "__main__":
    main()
