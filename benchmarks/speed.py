"""Compare SpineSynth with the thesis's generator in one run, and report the time and peak memory of `spinesynth run`.

python -m benchmarks.speed [--data DIRECTORY] [--device cuda] [network] [job] [process] [scaling]

Run it on an idle machine. It needs the `test` dependency group.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch

from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.imaging.normalisation import normalise_scan
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.reporting.report_schema import Report
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.device import Device, select_device
from SpineSynthLib.synthesis.model_file import load_model
from SpineSynthLib.synthesis.sampling import synthesize_ct
from SpineSynthLib.synthesis.thesis_generator import ThesisArchitecture, ThesisGenerator
from SpineSynthLib.synthesizing import synthesize_scan
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

SAMPLE_COUNT = 20
THESIS_SHAPE = (256, 128, 48)
TYPICAL_SCAN = "mr/chu_04.nii.gz"
JOB_ROUNDS = 5


def measure_min_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum duration of `repeats` calls of `function`, which excludes the warm-up."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def make_thesis_timer(device: Device) -> Callable[[int], float]:
    """Return a function that runs n passes of the warmed-up thesis generator at THESIS_SHAPE, and returns seconds."""
    layout = torch.contiguous_format if device.dtype == torch.float32 else torch.channels_last_3d
    thesis = ThesisGenerator(ThesisArchitecture()).to(device.name, memory_format=layout)
    image = torch.rand(1, 1, *THESIS_SHAPE, device=device.name)

    @torch.inference_mode()
    def measure_passes(pass_count: int) -> float:
        with device.autocast():
            return sum(measure_min_seconds(partial(thesis, image, torch.Generator()), 1) for _ in range(pass_count))

    measure_passes(1)
    return measure_passes


@torch.inference_mode()
def benchmark_network(scan: Volume, selected_device: Device) -> None:
    model = load_model()
    normalised = normalise_scan(scan, model.normalisation)
    sizes = zip(normalised.array.shape, THESIS_SHAPE, strict=True)
    mr = normalised.crop(tuple(slice((size - crop_size) // 2, (size + crop_size) // 2) for size, crop_size in sizes))
    float32_device = replace(selected_device, dtype=torch.float32)
    for device in dict.fromkeys([float32_device, selected_device]):
        measure_passes = make_thesis_timer(device)
        thesis_s = SAMPLE_COUNT * min(measure_passes(1), measure_passes(1))
        synthesize = partial(synthesize_ct, model.generator, samples=SAMPLE_COUNT, seed=0, device=device)
        spinesynth_s = measure_min_seconds(partial(synthesize, mr))
        print(f"{device.name}, {device.precision}: 20 samples at 256x128x48")
        print(f"  thesis {thesis_s:.1f} s (20 times one pass), SpineSynth {spinesynth_s:.2f} s")
        print(f"  speed-up: {thesis_s / spinesynth_s:.0f} times")

    def synthesize_whole() -> None:
        with synthesize_scan(model, scan, normalised, Settings(device=device.name), ignore_progress):
            pass

    print(f"All passes over the whole {normalised.array.shape} scan: {measure_min_seconds(synthesize_whole, 2):.2f} s")
    if device.name == "cuda":
        torch.cuda.reset_peak_memory_stats()
        synthesize_whole()
        print(f"  peak GPU memory {torch.cuda.max_memory_reserved() / 1e9:.2f} GB")


def make_run_command(scan: Path, output_directory: str, device: str) -> list[str]:
    return [sys.executable, "-m", "SpineSynthLib", "run", str(scan), "-o", output_directory, "--device", device]


def measure_run_seconds(scan: Path, device: str) -> float:
    """Return the duration of one `spinesynth run` process. Polling its memory would take 3% of a core."""
    with TemporaryDirectory() as directory:
        command = make_run_command(scan, directory, device)
        return measure_min_seconds(partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True), 1)


def run_command(scan: Path, device: str) -> tuple[float, float, Report]:
    """Return the seconds, the peak resident GB (polled every 10 ms) and the report of one `spinesynth run` process."""
    with TemporaryDirectory() as directory:
        start_time, peak_bytes = time.perf_counter(), 0
        child = psutil.Popen(make_run_command(scan, directory, device), stdout=subprocess.DEVNULL)
        while child.poll() is None:
            peak_bytes = max(peak_bytes, child.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - start_time
        return seconds, peak_bytes / 1e9, json.loads(Path(directory, "report.json").read_bytes())


def benchmark_job(scan: Path, selected_device: Device) -> None:
    """Compare a whole process with the thesis's sampling in float32, and with itself beside a busy process.

    The thesis's SAMPLE_COUNT passes are spread over the rounds, before and after each run, so that a change of the
    machine's load affects both terms of a ratio.
    """
    measure_run_seconds(scan, selected_device.name)  # Fill the file cache.
    measure_passes = make_thesis_timer(replace(selected_device, dtype=torch.float32))
    pass_count, rounds = SAMPLE_COUNT // (2 * JOB_ROUNDS), []
    for _ in range(JOB_ROUNDS):
        before_s = measure_passes(pass_count)
        idle_s = measure_run_seconds(scan, selected_device.name)
        thesis_s = JOB_ROUNDS * (before_s + measure_passes(pass_count))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
            try:
                busy_s = measure_run_seconds(scan, selected_device.name)
            finally:
                busy_process.kill()
        rounds.append(
            {
                "spinesynth run, s": idle_s,
                "the thesis's 20 float32 passes, s": thesis_s,
                "speed-up": thesis_s / idle_s,
                "slowdown with one core busy": busy_s / idle_s,
            }
        )
    print(f"{selected_device.name}, {selected_device.precision}: median and range of {JOB_ROUNDS} rounds")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"  {name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


def benchmark_process(name: str, scan: Path, device: str) -> None:
    seconds, peak_gb, report = run_command(scan, device)
    litres = np.prod(report["scan"]["size"]) * np.prod(report["scan"]["spacing_mm"]) / 1e6
    print(f"{name} ({litres:.1f} litres, {len(report['vertebrae'])} bones): {seconds:.1f} s, {peak_gb:.2f} GB")
    print("  seconds:", report["timing"])


def benchmark_scaling(device: str) -> None:
    """Process a phantom from C3 to the sacrum in fields of view of increasing size."""
    mr = make_phantom(PhantomSpec(cobb_deg=20, top=3, apex=16, seed=50)).mr()
    for size_mm, spacing_mm in (
        ((700, 350, 100), 0.6),
        ((700, 350, 100), 1),
        ((700, 400, 200), 1),
        ((700, 400, 400), 1),
    ):
        matrix = np.diag([spacing_mm] * 3 + [1.0])
        matrix[:3, 3] = mr.grid.get_corners_lps().mean(axis=0) - np.array(size_mm[::-1]) / 2
        scan = resample_volume(mr, Grid(tuple(round(side / spacing_mm) for side in size_mm), matrix), outside=0)
        noise = np.random.default_rng(0).integers(0, 20, scan.array.shape, np.int16)
        with TemporaryDirectory() as directory:
            path = Path(directory, "scan.nii.gz")
            write_volume(scan.with_array((scan.array * 1000).astype(np.int16) + noise), path)
            benchmark_process(f"{'x'.join(map(str, size_mm))} mm at {spacing_mm} mm", path, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["network", "job", "process", "scaling"])
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if "network" in args.parts:
        benchmark_network(read_volume(args.data / TYPICAL_SCAN), select_device(args.device))
    if "job" in args.parts:
        benchmark_job(args.data / TYPICAL_SCAN, select_device(args.device))
    if "process" in args.parts:
        for scan in ("mr/spider_069.nii.gz", "mr/zukic_dzz_t2.nii.gz", TYPICAL_SCAN):
            benchmark_process(scan, args.data / scan, args.device)
    if "scaling" in args.parts:
        benchmark_scaling(args.device)


if __name__ == "__main__":
    main()
