"""The writer of an output directory, shared by `run`, `batch`, `measure` and the export from 3D Slicer."""

import logging
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from SpineSynthLib.anatomy.label_io import BODIES_FILE, LABELS_FILE
from SpineSynthLib.anatomy.label_resampling import resample_body_labels, resample_vertebra_labels, transfer_level_labels
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.meshes import write_stl
from SpineSynthLib.imaging.nifti_writer import write_nifti
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.volume import Grid, Volume
from SpineSynthLib.reporting.baseline import CorrectableVolumes
from SpineSynthLib.reporting.exports import write_dicom, write_seg_nrrd
from SpineSynthLib.reporting.output_directory import (
    MEASURED_PREFIX,
    ResultOrigin,
    Revision,
    open_staging_directory,
    publish_results,
    read_report,
)
from SpineSynthLib.reporting.output_volumes import (
    PaddingWeights,
    compute_padding_weights,
    iterate_hu_slabs,
    iterate_review_slabs,
)
from SpineSynthLib.reporting.printable_model import make_printable_model
from SpineSynthLib.reporting.report_files import write_report_files
from SpineSynthLib.reporting.report_schema import Report, add_warnings
from SpineSynthLib.reporting.result_state import STATE_DIRECTORY, WRITTEN_LABELS_FILE, write_state
from SpineSynthLib.reporting.result_types import MeasuredSpine, SynthesisVolumes
from SpineSynthLib.reporting.screw_markups import write_screw_markups
from SpineSynthLib.warning_codes import ReportWarning, WarningCode, make_warning

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)

DISCS_FILE, CANAL_FILE, SEG_NRRD_FILE = "discs.nii.gz", "canal.nii.gz", "vertebrae.seg.nrrd"
SCREWS_FILE, PRINTABLE_MODEL_FILE, DICOM_DIRECTORY = "screws.mrk.json", "spine.stl", "dicom"
HU_FILES = {"ct": "synthetic_ct.nii.gz", "epistemic": "epistemic.nii.gz", "aleatoric": "aleatoric.nii.gz"}
WORKER_THREADS = 2
GRID_TOLERANCE_MM = 0.02
"""The largest difference between the matrix entries of two grids that count as equal."""


def write_results(
    spine: MeasuredSpine,
    report: Report,
    output_directory: Path,
    grid: Grid | None,
    origin: ResultOrigin,
    *,
    volumes: CorrectableVolumes | None = None,
    seg_nrrd: bool = False,
    dicom: bool = False,
    dicom_headers: "Sequence[Dataset] | None" = None,
    input_path: Path | None = None,
    scan_grid: Grid | None = None,
    written_labels: Volume | None = None,
    revision: Revision | None = None,
) -> None:
    """Write all files of a result to `output_directory`, or none of them.

    Args:
        spine: The source of the label maps and STL models.
        report: Updated in place to the content of report.json.
        output_directory: Created if it does not exist.
        grid: The orthogonal grid of the NIfTI files. None selects the working grid.
        origin: Determines which earlier result is replaced; see `publish_results`.
        volumes: The volumes of a run. None if only a label map was measured.
        seg_nrrd: Also write vertebrae.seg.nrrd: on the working grid with `volumes`, else on `grid`.
        dicom: Also write the synthetic CT and the labels to dicom/. Requires `volumes`.
        dicom_headers: The DICOM headers of the MR, if any.
        input_path: The file of the label map. It is preserved if it is in `output_directory`.
        scan_grid: The grid of the MR, for a `spine` whose metadata has none.
        written_labels: The voxels of vertebrae.nii.gz, on `grid`. None resamples `spine.labels`.
        revision: Passed to `publish_results`. Its `user_files` are copied from `output_directory`.
    """
    start_time = time.perf_counter()
    user_files = {name: (output_directory / name).read_bytes() for name in (revision.user_files if revision else ())}
    with open_staging_directory(output_directory) as directory:
        if volumes:
            (directory / STATE_DIRECTORY).mkdir()
        with ThreadPoolExecutor(WORKER_THREADS) as executor:
            # The longest task starts first, unless `_preserve_input_file` may still add a warning to the report.
            write_pages = partial(write_report_files, directory, report, spine, volumes)
            futures = [] if input_path else [executor.submit(write_pages)]
            futures.append(executor.submit(_write_models, spine, report, directory))
            if volumes:
                scan_grid = spine.metadata.scan_grid or scan_grid
                futures.append(executor.submit(write_state, volumes, spine, scan_grid, directory))
            labels = _make_output_labels(spine, volumes, grid, written_labels)
            futures.append(executor.submit(_write_label_maps, spine, grid, labels, directory))
            if volumes:
                padding = compute_padding_weights(volumes, labels)
                futures += [
                    executor.submit(_write_hu_volume, name, volumes, grid, padding, directory) for name in HU_FILES
                ]
                futures.append(executor.submit(_write_review, volumes, spine, labels, directory))
                futures.append(executor.submit(write_volume, labels, directory / WRITTEN_LABELS_FILE))
            if seg_nrrd:
                write_seg_nrrd(spine.labels if volumes else labels, directory / SEG_NRRD_FILE)
            if input_path:
                wait(futures)
                add_warnings(report, _preserve_input_file(input_path, output_directory, directory))
                write_pages()
            if volumes and dicom:
                ct, fine_ct = (_make_ct_volume(volumes, ct_grid, padding) for ct_grid in (grid, None))
                edited = report.get("edited", False)
                write_dicom(ct, labels, dicom_headers, directory / DICOM_DIRECTORY, edited=edited, fine_ct=fine_ct)
        for future in futures:
            future.result()
        for name, content in user_files.items():
            (directory / name).write_bytes(content)

        write_s = time.perf_counter() - start_time
        if volumes and "write_s" not in (timing := report.setdefault("timing", {})):
            timing.update({"write_s": round(write_s, 2), "total_s": round(timing.get("total_s", 0) + write_s, 2)})
        publish_results(directory, output_directory, report, origin, revision=revision)
    logger.info("Wrote the result files in %.2f s", write_s)


def is_on_grid(volume: Volume, grid: Grid) -> bool:
    """Return whether `volume` has the shape of `grid`, and its matrix within `GRID_TOLERANCE_MM`."""
    return volume.grid.shape_zyx == grid.shape_zyx and np.allclose(
        volume.ijk_to_lps, grid.ijk_to_lps, rtol=0, atol=GRID_TOLERANCE_MM
    )


def _make_output_labels(
    spine: MeasuredSpine, volumes: SynthesisVolumes | None, grid: Grid | None, labels: Volume | None
) -> Volume:
    """Return the vertebrae as they are written: `labels`, if given.

    On the grid of `spine.input_labels`, they have exactly the foreground voxels of that input.
    """
    if grid is None:
        return spine.labels
    if labels is None and spine.input_labels and is_on_grid(spine.input_labels, grid):
        labels = transfer_level_labels(spine.input_labels, spine.labels)
    if labels is None and volumes:
        labels = resample_vertebra_labels(spine.labels, volumes.bone, grid)
    labels = labels or resample_labels(spine.labels, grid)
    return SparseVolume(labels.crop(labels.support_box).array, labels.support_box, grid)


def _write_label_maps(spine: MeasuredSpine, grid: Grid | None, labels: Volume, directory: Path) -> None:
    """Write the vertebrae `labels`, and on their grid the bodies, discs and canal."""
    write_volume(labels, directory / LABELS_FILE)
    write_volume(
        resample_body_labels(labels, spine.labels, spine.bodies) if grid else spine.bodies, directory / BODIES_FILE
    )
    for name, soft_tissue in ((DISCS_FILE, spine.discs), (CANAL_FILE, spine.canal)):
        if soft_tissue:
            tissue = resample_labels(soft_tissue, labels.grid)
            slabs = (tissue.crop(box).array * (labels.crop(box).array == 0) for box in labels.grid.split_into_slabs())
            write_nifti(slabs, labels.grid, tissue.dtype, directory / name)


def _write_models(spine: MeasuredSpine, report: Report, directory: Path) -> None:
    """Write models/*.stl, the printable model and the screws."""
    (directory / "models").mkdir(exist_ok=True)
    for entry in spine.report["vertebrae"]:
        write_stl(spine.surfaces[entry["label"]], directory / entry["model"])
    if spine.surfaces:
        write_stl(make_printable_model(spine.labels, spine.discs), directory / PRINTABLE_MODEL_FILE)
    write_screw_markups(report["vertebrae"], directory / SCREWS_FILE)


def _make_ct_volume(volumes: SynthesisVolumes, grid: Grid | None, padding: PaddingWeights) -> Volume:
    array = np.concatenate(list(iterate_hu_slabs(volumes, "ct", grid, padding)))
    return Volume(array, (grid or volumes.mr.grid).ijk_to_lps)


def _write_review(volumes: CorrectableVolumes, spine: MeasuredSpine, labels: Volume, directory: Path) -> None:
    baseline = volumes.get_baseline(spine)
    is_edited = baseline.labels is not spine.labels and not np.array_equal(baseline.labels.array, spine.labels.array)
    model_labels = resample_vertebra_labels(baseline.labels, baseline.bone, labels.grid) if is_edited else labels
    slabs = iterate_review_slabs(volumes.bone, volumes.epistemic, labels, model_labels)
    write_nifti(slabs, labels.grid, np.float32, directory / "review.nii.gz")


def _write_hu_volume(
    role: str, volumes: SynthesisVolumes, grid: Grid | None, padding: PaddingWeights, directory: Path
) -> None:
    slabs = iterate_hu_slabs(volumes, role, grid, padding)
    write_nifti(slabs, grid or volumes.mr.grid, np.int16, directory / HU_FILES[role])


def _preserve_input_file(input_path: Path, output_directory: Path, staging_directory: Path) -> list[ReportWarning]:
    """Stage a copy of `input_path` if publishing would move or delete it, and rename a staged file of the same name."""
    warnings = []
    for path in output_directory.iterdir():
        if not (path.is_file() and path.samefile(input_path)):
            continue
        staged_path = staging_directory / path.name
        has_name_conflict = staged_path.exists()
        if has_name_conflict:
            output_name = MEASURED_PREFIX + path.name
            staged_path.rename(staging_directory / output_name)
            warnings.append(
                make_warning(WarningCode.INPUT_FILE_PRESERVED, input_name=path.name, output_name=output_name)
            )
        if has_name_conflict or path.name in read_report(output_directory).get("files", ()):
            shutil.copy2(input_path, staged_path)
    return warnings
