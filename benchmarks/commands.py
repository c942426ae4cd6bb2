"""Time each shell command as a whole process, on a small and a large phantom.

python -m benchmarks.commands [--sizes small large] [--directory DIRECTORY]

Run it on an idle machine. It needs the `test` dependency group. The scans are sagittal DICOM series with pixels of
0.7 mm and slices of 3.3 mm. `benchmarks.panel` times the panel's actions.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.training.augmentation.mr_acquisition import Scanner
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from Testing.helpers import make_ball_mask, make_matrix, make_slab_grid, write_series

SPECS = {
    "small": PhantomSpec(cobb_deg=15, top=20, apex=22, half_span=2, seed=201),
    "large": PhantomSpec(cobb_deg=35, top=8, apex=16, half_span=4, seed=202),
}
PIXEL_MM, SLICE_MM = 0.7, 3.3
ERASER_RADIUS_MM = 6


def write_inputs(spec: PhantomSpec, directory: Path) -> str:
    """Write the phantom's MR, CT, labels and landmarks to `directory`, and return a description of the MR."""
    phantom = make_phantom(spec)
    mr = phantom.mr(scanner=Scanner(slice_mm=SLICE_MM))
    shape_zyx = np.divide(mr.array.shape, (PIXEL_MM, PIXEL_MM, SLICE_MM)).astype(int)[[2, 0, 1]]
    centre_lps = mr.grid.get_corners_lps().mean(axis=0)
    grid = make_slab_grid(centre_lps, tuple(shape_zyx.tolist()), (PIXEL_MM, PIXEL_MM, SLICE_MM))
    scan = resample_volume(mr.with_array(1000 * mr.array.clip(0)), grid)
    for name in ("first", "second"):
        write_series(scan, directory / "scans" / name, 1, PatientID=name)
    misalignment = make_matrix(origin=(2, -3, 2))
    write_volume(Volume(phantom.ct.array.astype(np.int16), misalignment @ mr.ijk_to_lps), directory / "ct.nii.gz")
    write_volume(phantom.vertebrae, directory / "labels.nii.gz")
    rows = [f"{name},{x},{y},{z}" for name, (x, y, z) in phantom.landmarks.items()]
    (directory / "landmarks.csv").write_text("\n".join(["label,l,p,s", *rows]), encoding="utf-8")
    return f"{len(np.unique(phantom.vertebrae.array)) - 2} vertebrae, {'x'.join(map(str, mr.array.shape))} mm"


def erase_ball(labels_path: Path) -> None:
    """Erase a ball of bone from a label file, as an editor would."""
    labels = read_volume(labels_path)
    indices = np.argwhere(labels.array)
    labels.array[make_ball_mask(labels.grid, labels.grid.to_lps(indices[len(indices) // 2]), ERASER_RADIUS_MM)] = 0
    write_volume(labels, labels_path)


def time_commands(directory: Path) -> dict[str, str]:
    """Run the commands on the inputs in `directory`, and return a table cell for each: elapsed time (CPU time)."""
    cells = {}
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}

    def time_command(title: str, arguments: str) -> None:
        command = [sys.executable, "-m", "SpineSynthLib", *shlex.split(arguments)]
        start = os.times()
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"spinesynth {arguments} failed: {process.stderr}")
        _, _, user_s, system_s, elapsed_s = np.subtract(os.times(), start)
        cells[title] = f"{elapsed_s:.1f} ({user_s + system_s:.1f})"

    time_command("`run` from DICOM", "run scans/first -o run")
    time_command("`run --dicom`", "run scans/first -o dicom --dicom")
    time_command("`batch` of two scans", "batch scans -o batch")
    time_command("`batch` again, with nothing to do", "batch scans -o batch")
    time_command("`measure` a label map", "measure labels.nii.gz -o measured")
    shutil.copytree(directory / "run", directory / "edited")
    erase_ball(directory / "edited" / "vertebrae.nii.gz")
    time_command("`measure` an edited result", "measure edited/vertebrae.nii.gz -o edited")
    time_command("`validate`", "validate run landmarks.csv -o validation")
    time_command("`evaluate --labels`", "evaluate run --labels labels.nii.gz -o evaluation")
    time_command("`evaluate --labels --ct`", "evaluate run --labels labels.nii.gz --ct ct.nii.gz -o evaluation_ct")
    time_command("`compare`", "compare measured run -o comparison")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SPECS, default=list(SPECS))
    parser.add_argument("--directory", type=Path, help="A new directory in which to keep the inputs and outputs.")
    args = parser.parse_args()
    columns = {}
    with TemporaryDirectory() as temporary_directory:
        for size in args.sizes:
            directory = (args.directory or Path(temporary_directory)) / size
            directory.mkdir(parents=True)
            description = write_inputs(SPECS[size], directory)
            columns[description] = time_commands(directory)
    print("| Seconds (CPU seconds) |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for title in columns[description]:
        print(f"| {title} |", " | ".join(cells[title] for cells in columns.values()), "|")


if __name__ == "__main__":
    main()
