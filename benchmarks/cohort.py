"""Check that a batch that is killed three times loses no result, computes no scan twice and does not leak memory.

python benchmarks/cohort.py [--scans 100]

The scans are small blocks of a phantom, run with 2 samples. It needs the `bench` extra.
"""

import argparse
import csv
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.reporting.output_directory import REPORT_FILE, ResultState, compute_file_sha256, get_result_state
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

KILL_DELAYS_S = (0.05, 0.3, 1.0)
"""Delays between the completion of a scan and the kill, so that the kills interrupt different stages."""
HALF_BLOCK_ZYX = (48, 48, 32)
MAX_MEMORY_GROWTH_RATIO = 1.1


def write_cohort(input_directory: Path, scan_count: int) -> None:
    """Write `scan_count` distinct scans. Each file name occurs in two subdirectories."""
    mr = make_phantom(PhantomSpec(cobb_deg=20, top=20, apex=22, half_span=2, scale=0.8, seed=100)).mr()
    rng = np.random.default_rng(0)
    for index in range(scan_count):
        centre = np.array(mr.array.shape) // 2 + rng.integers(-8, 9, 3)
        block = mr.crop(
            tuple(
                slice(index_zyx - half_size, index_zyx + half_size)
                for index_zyx, half_size in zip(centre, HALF_BLOCK_ZYX, strict=True)
            )
        )
        values = np.abs(1000 * block.array + rng.normal(0, 10, block.array.shape)).astype(np.uint16)
        (site_directory := input_directory / f"site{index % 2}").mkdir(parents=True, exist_ok=True)
        write_volume(block.with_array(values), site_directory / f"scan{index // 2:03}.nii.gz")


def run_batch(
    input_directory: Path, output_directory: Path, kill_after_count: int | None = None, delay_s: float = 0
) -> list[float]:
    """Run the batch command and return its resident memory in MB after each computed scan.

    If `kill_after_count` is set, kill the process `delay_s` after it has computed that many scans.
    """
    arguments = ["batch", str(input_directory), "-o", str(output_directory), "--samples", "2"]
    command = [sys.executable, "-m", "SpineSynthLib", *arguments]
    memory_mb = []
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.endswith(": done.\n"):
                memory_mb.append(process.memory_info().rss / 1e6)
                if len(memory_mb) == kill_after_count:
                    time.sleep(delay_s)
                    process.kill()
                    break
    if kill_after_count is None and process.returncode:
        sys.exit(f"The batch ended with status {process.returncode}.")
    return memory_mb


def get_report_signatures(output_directory: Path) -> set[tuple[str, int, str]]:
    """Return the directory name, modification time and hash of each report. Recomputing a scan changes them."""
    return {
        (path.parent.name, path.stat().st_mtime_ns, compute_file_sha256(path))
        for path in output_directory.glob(f"*/{REPORT_FILE}")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=100)
    scan_count = parser.parse_args().scans
    with TemporaryDirectory() as temporary_directory:
        input_directory, output_directory = Path(temporary_directory, "scans"), Path(temporary_directory, "results")
        earlier_signatures = set()
        write_cohort(input_directory, scan_count)
        for delay_s in KILL_DELAYS_S:  # Kill early: the last process must run long enough to reveal a leak.
            run_batch(input_directory, output_directory, max(scan_count // 12, 1), delay_s)
            earlier_signatures |= get_report_signatures(output_directory)
            partial_count = len(list(output_directory.glob("*/.unfinished-*")))
            finished_count = len(get_report_signatures(output_directory))
            print(f"Killed with {finished_count} scans finished and {partial_count} partially written.", flush=True)
        memory_mb = run_batch(input_directory, output_directory)

        with (output_directory / "summary.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        complete_results = {
            row["results"]
            for row in rows
            if get_result_state(output_directory / row["results"]) == ResultState.AS_WRITTEN
        }
        lost_count = scan_count - len(complete_results)
        recomputed_count = len(earlier_signatures - get_report_signatures(output_directory))
        leftover_count = len([*output_directory.glob("*/.*"), *output_directory.rglob("*kept*")])
    quarter_medians_mb = [float(np.median(quarter)) for quarter in np.array_split(memory_mb, 4)]
    print(f"The last run computed {len(memory_mb)} scans, of {scan_count - finished_count} that were left.")
    print(f"Lost: {lost_count}. Computed twice: {recomputed_count}. Leftover files: {leftover_count}.")
    medians_text = ", ".join(f"{median_mb:.0f}" for median_mb in quarter_medians_mb)
    print(f"Median memory in each quarter of the last run: {medians_text} MB.")
    if (
        lost_count
        or recomputed_count
        or leftover_count
        or len(memory_mb) != scan_count - finished_count
        or quarter_medians_mb[-1] > MAX_MEMORY_GROWTH_RATIO * quarter_medians_mb[1]
    ):
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
