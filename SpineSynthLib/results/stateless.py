"""The reconstruction of a run's state from its result files, for a directory without `state/`."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkImagingStencil import vtkImageStencilToImage, vtkPolyDataToImageStencil
from vtkmodules.vtkIOGeometry import vtkSTLReader

from SpineSynthLib.anatomy.label_io import LABELS_FILE, read_label_map
from SpineSynthLib.anatomy.label_maps import merge_soft_tissue, to_verse_labels
from SpineSynthLib.anatomy.label_schemes import LabelScheme
from SpineSynthLib.anatomy.levels import LEVEL_NAMES
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import read_volume
from SpineSynthLib.imaging.resampling import compute_field_of_view, make_working_grid, resample_labels, resample_volume
from SpineSynthLib.imaging.volume import AIR_HU, Grid, Volume
from SpineSynthLib.pipeline import WORKING_SPACING_MM
from SpineSynthLib.reporting.output_directory import compute_file_sha256, read_report
from SpineSynthLib.reporting.report_schema import ScanEntry
from SpineSynthLib.reporting.spine_writer import CANAL_FILE, DISCS_FILE
from SpineSynthLib.reporting.volume_encoding import encode_volumes
from SpineSynthLib.results.label_differences import match_labels, rename_labels

MIN_STROKE_MM3 = 15
VOLUME_FILES = {
    "ct": "synthetic_ct.nii.gz",
    "epistemic": "epistemic.nii.gz",
    "aleatoric": "aleatoric.nii.gz",
    "review": "review.nii.gz",
}


def read_result_labels(path: Path) -> Volume:
    """Read a result's label file. Its numbers are VerSe's, so no other scheme is considered."""
    return to_verse_labels(read_label_map(path, LabelScheme.VERSE))


def read_stateless_grids(directory: Path) -> tuple[Grid, Grid]:
    """Return the working grid and the grid of the result's volumes. Raise `InputError` if a volume is missing."""
    if missing_names := [name for name in VOLUME_FILES.values() if not (directory / name).is_file()]:
        raise InputError(f"The result directory has no {missing_names[0]}.")
    output_grid = read_volume(directory / VOLUME_FILES["epistemic"]).grid
    return make_working_grid(output_grid, WORKING_SPACING_MM), output_grid


def estimate_scan_grid(scan: ScanEntry, working_grid: Grid) -> Grid:
    """Return a grid along the axes of `working_grid` with the size and spacing of `scan`, matched by their extents."""
    scan_axes = np.argsort(np.multiply(scan["size"], scan["spacing_mm"]))
    axes = scan_axes[np.argsort(np.argsort(working_grid.shape_zyx[::-1]))]
    size_xyz, spacing_xyz = np.take(scan["size"], axes), np.take(scan["spacing_mm"], axes)
    matrix = np.diag([*spacing_xyz, 1.0])
    matrix[:3, 3] = working_grid.get_corners_lps().mean(axis=0) - (size_xyz - 1) * spacing_xyz / 2
    return Grid(tuple(size_xyz[::-1].tolist()), matrix)


def rebuild_state(directory: Path, recorded_labels: Volume, is_labels_file_edited: bool) -> dict[str, Volume]:
    """Return the volumes of `encode_state` that the result files determine, on the grid of `recorded_labels`."""
    grid = recorded_labels.grid
    volumes = {role: read_volume(directory / name) for role, name in VOLUME_FILES.items()}
    review, output_grid = volumes.pop("review"), volumes["ct"].grid
    labels = resample_labels(
        recorded_labels if is_labels_file_edited else read_result_labels(directory / LABELS_FILE), output_grid
    )
    volumes["bone"] = review.with_array(np.where(labels.array > 0, 1 - review.array, review.array))
    volumes = {
        role: resample_volume(volume.with_array(volume.array.astype(np.float32)), grid)
        for role, volume in volumes.items()
    }
    is_padding = (volumes["ct"].array < AIR_HU + 1) & (volumes["aleatoric"].array < 1)
    state = encode_volumes(volumes)
    scanned = compute_field_of_view(output_grid, grid) & ~is_padding
    state["scanned"] = recorded_labels.with_array(scanned.view(np.uint8))
    if soft_tissue := read_soft_tissue(directory, grid):
        state["soft_tissue"] = soft_tissue
    return state


def read_soft_tissue(directory: Path, grid: Grid) -> Volume | None:
    """Return the result's canal and discs on `grid`. Discs that were derived from the end plates are omitted."""
    report = read_report(directory)
    has_discs = "deformity" in report and any(entry["segmented"] for entry in report["deformity"]["discs"])
    discs, canal = (
        resample_labels(read_volume(directory / name), grid).array
        if is_used and name in report["files"] and (directory / name).is_file()
        else None
        for name, is_used in ((DISCS_FILE, has_discs), (CANAL_FILE, True))
    )
    soft_tissue = merge_soft_tissue(discs, canal)
    return None if soft_tissue is None else Volume(soft_tissue, grid.ijk_to_lps)


def rasterise_models(directory: Path, grid: Grid) -> Volume | None:
    """Return the labels that the result's STL models enclose on the working grid; None if one is missing or edited.

    The models were made on that grid, so they hold the detail that a label file with thick slices lacks.
    """
    report, labels = read_report(directory), Volume(np.zeros(grid.shape_zyx, np.uint8), grid.ijk_to_lps)
    for entry in report["vertebrae"]:
        name = f"models/{LEVEL_NAMES.get(entry['label'])}.stl"
        if not (directory / name).is_file() or compute_file_sha256(directory / name) != report["files"].get(name):
            return None
        _fill_surface(directory / name, entry["label"], labels)
    return labels


def estimate_unedited_labels(recorded: Volume, edited: Volume) -> Volume:
    """Return `recorded` on the grid of `edited`, without the differences that are too small to be strokes."""
    labels = resample_labels(recorded, edited.grid)
    is_different = rename_labels(labels, mapping := match_labels(labels.array, edited.array)).array != edited.array
    components = ndimage.label(is_different)[0]
    is_small = np.bincount(components[is_different], minlength=1) * edited.grid.voxel_mm3 < MIN_STROKE_MM3
    is_noise = is_different & is_small[components]
    labels.array[is_noise] = rename_labels(edited, {new: old for old, new in mapping.items()}).array[is_noise]
    return labels


def _fill_surface(path: Path, label: int, labels: Volume) -> None:
    """Set the voxels of `labels`, whose axes are LPS, inside the STL surface `path` to `label`."""
    reader, stencil, converter = vtkSTLReader(), vtkPolyDataToImageStencil(), vtkImageStencilToImage()
    reader.SetFileName(str(path))
    reader.Update()
    region = labels.crop(labels.grid.get_covering_box(np.reshape(reader.GetOutput().GetBounds(), (3, 2)).T))
    stencil.SetInputConnection(reader.GetOutputPort())
    stencil.SetOutputOrigin(*region.ijk_to_lps[:3, 3])
    stencil.SetOutputSpacing(*region.grid.spacing_zyx_mm[::-1])
    stencil.SetOutputWholeExtent([end for size in region.array.shape[::-1] for end in (0, size - 1)])
    converter.SetInputConnection(stencil.GetOutputPort())
    converter.Update()
    region.array[vtk_to_numpy(converter.GetOutput().GetPointData().GetScalars()).reshape(region.array.shape) > 0] = (
        label
    )
