"""The state of a run: the working-grid volumes from which its result is rebuilt, in a scene or in `state/`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume, write_volume
from SpineSynthLib.imaging.nifti_writer import write_nifti
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Grid, NiftiSform, Volume
from SpineSynthLib.reporting.baseline import CorrectableVolumes
from SpineSynthLib.reporting.output_directory import read_json_object
from SpineSynthLib.reporting.result_types import MeasuredSpine
from SpineSynthLib.reporting.volume_encoding import VOLUME_ENCODINGS, encode_volumes, iterate_encoded_slabs

STATE_FORMAT_VERSION = 1
STATE_DIRECTORY = "state"
STATE_FILE = f"{STATE_DIRECTORY}/state.json"
MR_FILE, SCANNED_FILE = f"{STATE_DIRECTORY}/normalised.nii.gz", f"{STATE_DIRECTORY}/scanned.nii.gz"
MODEL_LABELS_FILE, BONE_FILE = f"{STATE_DIRECTORY}/labels.nii.gz", f"{STATE_DIRECTORY}/bone.nii.gz"
FINE_LABELS_FILE = f"{STATE_DIRECTORY}/vertebrae.nii.gz"
"""The current labels, on the working grid."""
WRITTEN_LABELS_FILE = f"{STATE_DIRECTORY}/written_vertebrae.nii.gz"
"""A copy of vertebrae.nii.gz, from which a later edit of that file is told apart."""
STATE_ROLES = ("ct", "epistemic", "aleatoric", "bone", "scanned", "normalised", "labels", "votes", "soft_tissue")


def encode_state(volumes: CorrectableVolumes, spine: MeasuredSpine) -> dict[str, Volume]:
    """Return the model's output before any correction, as integer volumes on the working grid, by `STATE_ROLES`.

    "normalised", "votes" and "soft_tissue" are omitted if the result lacks them.
    """
    label_maps = {role: volume.with_array(volume.array) for role, volume in _get_label_state(volumes, spine).items()}
    return encode_volumes(_get_encodable_state(volumes, spine)) | label_maps


def _get_encodable_state(volumes: CorrectableVolumes, spine: MeasuredSpine) -> dict[str, Volume]:
    """Return the volumes of `encode_state` that have to be encoded."""
    baseline = volumes.get_baseline(spine)
    state = {role: getattr(baseline, role) for role in ("ct", "epistemic", "aleatoric", "bone")}
    state["scanned"] = volumes.scanned
    if volumes.has_mr:
        state["normalised"] = volumes.mr
    return {role: resample_volume(volume, volumes.mr.grid) for role, volume in state.items()}


def _get_label_state(volumes: CorrectableVolumes, spine: MeasuredSpine) -> dict[str, Volume]:
    """Return the other volumes of `encode_state`."""
    state = {"labels": volumes.get_baseline(spine).labels}
    if spine.input_labels is None:  # Otherwise these volumes are on another grid.
        for role, volume in (("votes", spine.metadata.votes), ("soft_tissue", spine.metadata.soft_tissue)):
            if volume:
                state[role] = volume
    return state


def write_state(volumes: CorrectableVolumes, spine: MeasuredSpine, scan_grid: Grid | None, directory: Path) -> None:
    """Write `encode_state`, the current labels and the exact geometry to `directory`/state, which must exist."""
    for role, volume in _get_encodable_state(volumes, spine).items():
        path = directory / STATE_DIRECTORY / f"{role}.nii.gz"
        write_nifti(iterate_encoded_slabs(role, volume), volume.grid, VOLUME_ENCODINGS[role].dtype, path)
    for role, volume in _get_label_state(volumes, spine).items():
        write_volume(volume, directory / STATE_DIRECTORY / f"{role}.nii.gz")
    write_volume(spine.labels, directory / FINE_LABELS_FILE)
    content = {
        "format_version": STATE_FORMAT_VERSION,
        "working_grid": _serialise_grid(volumes.mr.grid),
        "scan_grid": scan_grid and _serialise_grid(scan_grid),
    }
    (directory / STATE_FILE).write_text(json.dumps(content) + "\n", encoding="utf-8")


def read_state_grids(directory: Path) -> tuple[Grid, Grid | None]:
    """Return the working grid and the scan's grid. Raise `InputError` for another `format_version`."""
    content = read_json_object(directory / STATE_FILE)
    if content.get("format_version") != STATE_FORMAT_VERSION:
        raise InputError(f"{STATE_FILE} is damaged, or is from a later version of SpineSynth; update SpineSynth.")
    return _parse_grid(content["working_grid"]), content["scan_grid"] and _parse_grid(content["scan_grid"])


def read_state(directory: Path, grid: Grid) -> dict[str, Volume]:
    """Return the volumes of `encode_state` from `directory`, whose working grid is `grid`."""
    paths = {role: directory / STATE_DIRECTORY / f"{role}.nii.gz" for role in STATE_ROLES}
    with ThreadPoolExecutor(2) as executor:
        futures = {
            role: executor.submit(read_state_volume, path, grid) for role, path in paths.items() if path.exists()
        }
    return {role: future.result() for role, future in futures.items()}


def read_state_volume(path: Path, grid: Grid) -> Volume:
    """Read `path` with the matrix of `grid`, because a NIfTI header rounds it to float32."""
    array = read_volume(path).array
    if array.shape != grid.shape_zyx:
        raise InputError(f"{STATE_DIRECTORY}/{path.name} has the shape {array.shape}, not {grid.shape_zyx}.")
    return Volume(array, grid.ijk_to_lps)


def _serialise_grid(grid: Grid) -> dict[str, Any]:
    sform = grid.sform and {"code": int(grid.sform.code), "ijk_to_ras": grid.sform.ijk_to_ras.tolist()}
    return {"shape_zyx": list(map(int, grid.shape_zyx)), "ijk_to_lps": grid.ijk_to_lps.tolist(), "sform": sform}


def _parse_grid(entry: dict[str, Any]) -> Grid:
    sform = entry["sform"] and NiftiSform(entry["sform"]["code"], np.array(entry["sform"]["ijk_to_ras"]))
    return Grid(tuple(entry["shape_zyx"]), np.array(entry["ijk_to_lps"]), sform)
