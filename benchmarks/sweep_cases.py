"""The perturbed cases of a data split, with the generator's outputs cached on disk.

python -m benchmarks.sweep_cases {train,dev} CACHE_DIRECTORY [--data DIRECTORY] [--model FILE]

The command fills the cache, and several processes may share the work. Use one cache directory per model.
"""

import argparse
import csv
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path

import numpy as np
from isal import igzip

from benchmarks.perturbations import KINDS, Perturbation, perturb_scan, sample_perturbation
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.normalisation import normalise_scan
from SpineSynthLib.imaging.padding import find_padding, find_scanned_voxels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.outputs import AnatomyMaps, InstanceMaps, ScanSynthesis, SpineDetail

SAMPLE_COUNT = 4
DEFAULT_DATA = Path(__file__).parents[2] / "shared" / "data"
CASES_PER_SCAN = {
    "dev": {"spidert1": 18, "spidert2": 18, "chu": 16, "zukic": 14, "myoseg": 14, "spider": 4, "sct": 12},
    "train": {"spidert1": 2, "spidert2": 3, "chu": 2, "myoseg": 0.5, "spider": 0.3, "sct": 5, "simulated": 2},
}
"""By split and source. A fraction is the probability of one case."""
SEQUENCES = ("t2", "t1", "water")
MAX_SIMULATED_HEIGHT_MM, MAX_SIMULATED_WIDTH_MM = 330, 100


@dataclass(frozen=True)
class CaseSpec:
    """One case. Case 0 of each `dev` scan and of each unlabelled scan is unaltered."""

    row: dict[str, str]
    index: int
    perturbation: Perturbation

    @property
    def scan_name(self) -> str:
        return Path(self.row["image"] or self.row["labels"]).name.removesuffix(".nii.gz")

    @property
    def name(self) -> str:
        return f"{self.scan_name}-{self.index}"


@dataclass(frozen=True)
class SweepCase:
    """The inputs of the segmentation stage, and the reference labels, which are None for an unlabelled scan."""

    mr: Volume
    scanned: Volume
    scan_grid: Grid
    synthesis: ScanSynthesis
    reference: Volume | None

    def __getstate__(self) -> dict:
        """Quantise to 8 bits, which is enough for segmentation."""
        return {
            "mr": self.mr.with_array(np.rint(self.mr.array * 170).astype(np.uint8)),
            "unchanged": {"scanned": self.scanned, "scan_grid": self.scan_grid, "reference": self.reference},
            **_quantise_synthesis(self.synthesis),
        }

    def __setstate__(self, state: dict) -> None:
        mr = state["mr"].with_array(state["mr"].array / np.float32(170))
        vars(self).update(mr=mr, synthesis=_restore_synthesis(state, mr), **state["unchanged"])


def _quantise_synthesis(synthesis: ScanSynthesis) -> dict:
    """Keep only the detail, with its CT in the bone window and its offsets near bone."""
    detail = synthesis.detail
    assert detail
    anatomy = detail.anatomy
    maps = {field.name: np.rint(getattr(anatomy, field.name) * 255).astype(np.uint8) for field in fields(anatomy)[:5]}
    offsets = anatomy.instance_maps.offsets.astype(np.float16)
    offsets[np.nonzero(maps["vertebra"][::2, ::2, ::2] < 3)] = 0
    return {
        "box": detail.box,
        "ct": detail.ct.with_array(np.rint(detail.ct.array.clip(0, 255)).astype(np.uint8)),
        "maps": maps,
        "votes": anatomy.votes,
        "instance_maps": InstanceMaps(offsets, anatomy.instance_maps.levels.astype(np.float16)),
    }


def _restore_synthesis(state: dict, mr: Volume) -> ScanSynthesis:
    maps = {name: values / np.float32(255) for name, values in state["maps"].items()}
    instance_maps = InstanceMaps(*(values.astype(np.float32) for values in vars(state["instance_maps"]).values()))
    anatomy = AnatomyMaps(**maps, votes=state["votes"], instance_maps=instance_maps)
    ct, zeros = state["ct"], mr.with_array(np.zeros(mr.array.shape, np.float32))
    return ScanSynthesis(
        zeros, zeros, zeros, SpineDetail(state["box"], ct.with_array(ct.array.astype(np.float32)), anatomy)
    )


def list_cases(data_directory: Path, split: str) -> list[CaseSpec]:
    """Return the cases of `split`. Each has one of the `KINDS`, in turn, and half of them have a second."""
    specs, kind_index = [], 0
    for row in csv.DictReader((data_directory / "manifest.csv").read_text(encoding="utf-8").splitlines()):
        is_simulated = row["modality"] == "CT" and row["label_kind"] == "whole"
        count = CASES_PER_SCAN[split].get("simulated" if is_simulated else row["source"], 0)
        if row["split"] != split or not (is_simulated or row["image"]):
            continue
        rng = np.random.default_rng(zlib.crc32((row["image"] + row["labels"]).encode()))
        for index in range(int(count + rng.random())):
            kinds = {KINDS[kind_index % len(KINDS)], rng.choice(KINDS) if rng.random() < 0.5 else "seed"}
            if row["source"] == "spider" and not is_simulated:
                kinds -= {"width", "bend", "roll"}
            is_unaltered = index == 0 and (split == "dev" or not row["labels"])
            kind_index += not is_unaltered
            specs.append(CaseSpec(row, index, Perturbation() if is_unaltered else sample_perturbation(kinds, rng)))
    return specs


def read_cached_cases(data_directory: Path, split: str, cache_directory: Path) -> Iterator[tuple[CaseSpec, SweepCase]]:
    """Yield the cases of `split` that are in the cache."""
    for spec in list_cases(data_directory, split):
        if (path := cache_directory / f"{spec.name}.pickle.gz").exists():
            yield spec, pickle.loads(igzip.decompress(path.read_bytes()))


@lru_cache(1)
def _prepare_simulation(data_directory: Path, image: str, labels: str):  # noqa: ANN202
    from SpineSynthLib.training.data.preprocessing import prepare_case
    from SpineSynthLib.training.data.sources import Source

    return prepare_case(
        Source(labels, "CT", data_directory / image if image else None, data_directory / labels, "whole")
    )


def _simulate_scan(data_directory: Path, spec: CaseSpec) -> tuple[Volume, Volume] | None:
    """Return an MR simulated from a labelled CT, and its labels. Odd cases have a metal void or strong noise."""
    import torch

    from SpineSynthLib.training.augmentation.mr_acquisition import Scanner, add_signal_void, add_speckle, simulate_mr

    if not (case := _prepare_simulation(data_directory, spec.row["image"], spec.row["labels"])):
        return None
    rng = np.random.default_rng(spec.perturbation.seed)
    signal = torch.from_numpy(simulate_mr(case, rng.choice(SEQUENCES), Scanner(), spec.perturbation.seed, 0.2))
    centres = case.centres[np.isfinite(case.centres[:, 0])]
    centre = rng.choice(centres)
    if spec.index % 2 and rng.random() < 0.6:
        signal = add_signal_void(signal, centre + rng.uniform(-10, 10, 3), rng.uniform(12, 22))
    elif spec.index % 2:
        signal = add_speckle(signal, centre, 30, 0.5, torch.Generator())
    z, x = max(int(centre[0]) - MAX_SIMULATED_HEIGHT_MM // 2, 0), max(int(centre[2]) - MAX_SIMULATED_WIDTH_MM // 2, 0)
    box = np.s_[z : z + MAX_SIMULATED_HEIGHT_MM, :, x : x + MAX_SIMULATED_WIDTH_MM]
    return Volume(signal.numpy(), np.eye(4)).crop(box), Volume(case.vertebrae, np.eye(4)).crop(box)


def compute_case(data_directory: Path, spec: CaseSpec, model_path: Path | None) -> SweepCase | None:
    """Alter the scan of `spec` and run the generator on it. Return None if no scan can be simulated."""
    from SpineSynthLib.synthesis.model_file import SHIPPED_MODEL, load_model
    from SpineSynthLib.synthesizing import synthesize_scan

    if spec.row["modality"] == "CT":
        if not (simulated := _simulate_scan(data_directory, spec)):
            return None
        scan, labels = simulated
    else:
        scan = read_volume(data_directory / spec.row["image"])
        everywhere = scan.with_array(np.ones(scan.array.shape, np.uint8))
        labels = read_volume(data_directory / spec.row["labels"]) if spec.row["labels"] else everywhere
    scan, labels = perturb_scan(scan, labels, spec.perturbation)
    model = load_model(model_path or SHIPPED_MODEL)
    mr = normalise_scan(scan, model.normalisation)
    scanned = find_scanned_voxels(scan, find_padding(mr))
    with synthesize_scan(model, scan, mr, Settings(SAMPLE_COUNT, spec.perturbation.seed), lambda *_: None) as result:
        return SweepCase(mr, scanned, scan.grid, result.synthesis, labels if spec.row["labels"] else None)


def fill_cache(data_directory: Path, split: str, cache_directory: Path, model_path: Path | None) -> None:
    """Compute the cases of `split` that no process has started."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    for spec in list_cases(data_directory, split):
        try:
            (cache_directory / f"{spec.name}.started").touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            case = compute_case(data_directory, spec, model_path)
        except InputError as error:
            (cache_directory / f"{spec.name}.refused").write_text(str(error))
            continue
        if case:
            (cache_directory / f"{spec.name}.pickle.gz").write_bytes(igzip.compress(pickle.dumps(case), 1))
        print(spec.name, flush=True)


def parse_arguments(description: str | None, *, with_split: bool = False) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if with_split:
        parser.add_argument("split", choices=CASES_PER_SCAN)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA)
    parser.add_argument("--model", type=Path)
    return parser.parse_args()


if __name__ == "__main__":
    from benchmarks import sweep_cases  # Pickles must name this module, not __main__.

    arguments = parse_arguments(__doc__, with_split=True)
    sweep_cases.fill_cache(arguments.data, arguments.split, arguments.cache_directory, arguments.model)
