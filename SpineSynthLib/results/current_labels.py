"""The current labels of a run's directory, with the edits that another program made to its label files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from SpineSynthLib.anatomy.label_io import LABELS_FILE
from SpineSynthLib.anatomy.label_maps import remove_small_components
from SpineSynthLib.anatomy.label_resampling import resample_vertebra_labels
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import orthogonalise_grid, read_volume
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.reporting.output_directory import compute_file_sha256, read_report
from SpineSynthLib.reporting.result_state import (
    BONE_FILE,
    FINE_LABELS_FILE,
    MODEL_LABELS_FILE,
    STATE_DIRECTORY,
    STATE_FILE,
    WRITTEN_LABELS_FILE,
    read_state_grids,
    read_state_volume,
)
from SpineSynthLib.reporting.spine_writer import SEG_NRRD_FILE, is_on_grid
from SpineSynthLib.reporting.volume_encoding import decode_volumes
from SpineSynthLib.results.label_differences import transfer_edit
from SpineSynthLib.results.stateless import (
    estimate_unedited_labels,
    rasterise_models,
    read_result_labels,
    read_stateless_grids,
)


@dataclass(frozen=True)
class CurrentLabels:
    """The labels of a run's directory.

    Attributes:
        recorded: On the working grid, the labels that report.json describes.
        fine: On the working grid, the labels with any later edit.
        written: The content of vertebrae.nii.gz if it corresponds to `fine` and is on its original grid, else None.
        edited_file: The name of the label file that was edited after report.json was written, if any.
    """

    recorded: Volume
    fine: Volume
    written: Volume | None
    edited_file: str | None


def has_state(directory: Path) -> bool:
    """Return whether the result has all its files of `state/`."""
    names = [name for name in read_report(directory).get("files", ()) if name.startswith(f"{STATE_DIRECTORY}/")]
    return STATE_FILE in names and all((directory / name).is_file() for name in names)


def find_edited_label_file(directory: Path) -> str | None:
    """Return the name of the label file that differs from its recorded digest. Raise `InputError` if two do."""
    digests = read_report(directory).get("files", {})
    names = [
        name
        for name in (LABELS_FILE, SEG_NRRD_FILE)
        if name in digests and (directory / name).is_file() and compute_file_sha256(directory / name) != digests[name]
    ]
    if len(names) > 1:
        raise InputError(f"Both {LABELS_FILE} and {SEG_NRRD_FILE} were edited; move the outdated one elsewhere.")
    return names[0] if names else None


def read_current_labels(directory: Path) -> CurrentLabels:
    """Read the labels of the run in `directory`. Raise `InputError` if an edited file is not a vertebra label map."""
    edited_file = find_edited_label_file(directory)
    edited = read_result_labels(directory / edited_file) if edited_file else None
    if is_stateful := has_state(directory):
        recorded = read_state_volume(directory / FINE_LABELS_FILE, read_state_grids(directory)[0])
        written = read_volume(directory / WRITTEN_LABELS_FILE)
    else:
        recorded, written = _read_stateless_labels(directory, edited if edited_file == LABELS_FILE else None)
    if edited is None:
        return CurrentLabels(recorded, recorded, written, None)

    if edited_file == SEG_NRRD_FILE or _is_on_working_lattice(edited, recorded.grid):
        fine = _resample_nearest(edited, recorded.grid)
    else:
        after = _resample_nearest(edited, written.grid)
        model_labels = _find_restored_model_labels(directory, recorded, after) if is_stateful else None
        fine = model_labels or transfer_edit(recorded, written, after)
    fine = fine.with_array(fine.array.copy())
    remove_small_components(fine)
    is_reusable = edited_file == LABELS_FILE and is_on_grid(edited, written.grid)
    return CurrentLabels(recorded, fine, edited if is_reusable else None, edited_file)


def _find_restored_model_labels(directory: Path, recorded: Volume, labels: Volume) -> Volume | None:
    """Return the model's labels if the file content `labels` undoes all corrections that `recorded` has."""
    model_labels = read_state_volume(directory / MODEL_LABELS_FILE, recorded.grid)
    if np.array_equal(model_labels.array, recorded.array):
        return None
    exact_grids = [grid and orthogonalise_grid(grid) for grid in read_state_grids(directory)]
    grid = next((grid for grid in exact_grids if grid and is_on_grid(labels, grid)), labels.grid)
    bone = decode_volumes({"bone": read_state_volume(directory / BONE_FILE, recorded.grid)})["bone"]
    is_restored = np.array_equal(resample_vertebra_labels(model_labels, bone, grid).array, labels.array)
    return model_labels if is_restored else None


def _read_stateless_labels(directory: Path, edited: Volume | None) -> tuple[Volume, Volume]:
    """Return the labels that report.json describes, on the working grid and on the grid of the result's volumes.

    `edited` is the content of vertebrae.nii.gz if that file has been edited.
    """
    grid, output_grid = read_stateless_grids(directory)
    labels, path = (
        _resample_nearest(edited or read_result_labels(directory / LABELS_FILE), output_grid),
        directory / SEG_NRRD_FILE,
    )
    if path.is_file() and compute_file_sha256(path) == read_report(directory)["files"].get(SEG_NRRD_FILE):
        recorded = resample_labels(read_result_labels(path), grid)
    else:
        recorded = rasterise_models(directory, grid) or resample_labels(labels, grid)
    return recorded, estimate_unedited_labels(recorded, labels) if edited else labels


def _is_on_working_lattice(labels: Volume, grid: Grid) -> bool:
    """Return whether the voxels of `labels` coincide with those of `grid`, as after an export of a segmentation."""
    to_grid = np.linalg.solve(grid.ijk_to_lps, labels.ijk_to_lps)
    return bool(
        np.allclose(to_grid, to_grid.round(), atol=1e-3) and np.isclose(abs(np.linalg.det(to_grid)), 1, atol=0.01)
    )


def _resample_nearest(labels: Volume, grid: Grid) -> Volume:
    """Return `labels` on `grid`. Editors may crop a label map or reorder its axes."""
    return resample_volume(labels, grid, sitk.sitkNearestNeighbor, 0)
