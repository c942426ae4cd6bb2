"""Training examples for the partition network, from the manifest's `train` rows and from phantoms."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
from scipy import ndimage

from SpineSynthLib.anatomy.label_maps import (
    extract_label_masks,
    find_label_boxes,
    make_measurement_grid,
    to_verse_labels,
)
from SpineSynthLib.anatomy.levels import C1, C2, LEVELS, T1, UNKNOWN_LEVEL
from SpineSynthLib.anatomy.local_frames import (
    BACK,
    LocalFrame,
    estimate_local_frames,
    find_body_core,
    get_mask_points_lps,
)
from SpineSynthLib.anatomy.partition.input_grid import blur_mask
from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.imaging.scans import read_scan
from SpineSynthLib.imaging.volume import Array, Volume
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

PHANTOM_COUNT = 4
OPENING_FRACTION = 0.62
SLAB_BODY_MM3 = 3000


class ExampleKind(StrEnum):
    """The source of an example, which determines how its body mask is obtained."""

    CT = "ct"  # whole vertebrae; the body is estimated by `estimate_body_mask`
    MR_BODY = "mr_body"  # bodies alone
    MR_SLAB = "mr_slab"  # mid-sagittal slabs, in which the canal separates body and arch
    PHANTOM = "phantom"  # exact body masks


@dataclass(frozen=True)
class Example:
    """One vertebra. `masks` holds the blurred body and arch as (2, z, y, x) uint8, on the grid of `ijk_to_lps`."""

    kind: ExampleKind
    masks: Array
    ijk_to_lps: Array
    frame: LocalFrame


def generate_examples(data_directory: Path) -> Iterator[Example]:
    """Yield the examples listed in `data_directory`/manifest.csv, then those of `PHANTOM_COUNT` phantoms.

    Subjects with a `subregions` mask are the partition's test set and are excluded.
    """
    try:
        with (data_directory / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    except FileNotFoundError:
        raise InputError("The data directory has no manifest.csv.") from None
    test_subjects = {row["subject"] for row in rows if row["label_kind"] == "subregions"}
    for row in rows:
        if row["split"] == "train" and row["label_kind"] in ("whole", "bodies") and row["subject"] not in test_subjects:
            labels = to_verse_labels(read_scan(data_directory / row["labels"]))
            labels = resample_labels(labels, make_measurement_grid(labels))
            if row["label_kind"] == "bodies":
                yield from _generate_vertebra_examples(ExampleKind.MR_BODY, labels, labels)
            elif row["modality"] == "MR":
                yield from _generate_slab_examples(labels)
            elif "myelogram" not in row.get("notes", ""):  # Its labels include intrathecal contrast as bone.
                yield from _generate_vertebra_examples(ExampleKind.CT, labels, None)
    for seed in range(PHANTOM_COUNT):
        rng = np.random.default_rng(seed)
        cobb_deg = rng.uniform(20, 80) * (-1) ** seed
        spec = PhantomSpec(cobb_deg, cobb_deg / 2, 3 + 3 * seed, 19 - seed, 4, (1.05, 0.7, 0.95, 0.8)[seed], seed)
        phantom = make_phantom(spec)
        yield from _generate_vertebra_examples(ExampleKind.PHANTOM, phantom.vertebrae, phantom.bodies)


def estimate_body_mask(mask: Volume, frame: LocalFrame, level: int) -> Array:
    """Estimate the body of the vertebra `mask` (1 mm working grid) by morphological opening.

    Voxels far posterior or lateral to the opened body, and those that connect them to it, are removed.
    """
    depth = ndimage.distance_transform_edt(np.pad(mask.array, 1))[1:-1, 1:-1, 1:-1]
    local_points = np.zeros((*depth.shape, 3), np.float32)
    local_points[mask.array] = frame.to_local(get_mask_points_lps(mask)) / frame.size_mm
    is_central = mask.array & (np.linalg.norm(local_points, axis=-1) < 0.3)
    radius = OPENING_FRACTION * depth[is_central].max()
    cores, _ = ndimage.label((depth > radius) & (np.abs(local_points[..., 0]) < 0.62) & (local_points[..., 1] < 0.6))
    core_distance = ndimage.distance_transform_edt(
        cores != np.bincount(cores[is_central], minlength=2)[1:].argmax() + 1
    )
    max_body_distance = 1.6 * radius + 3
    is_lateral = np.abs(local_points[..., 0]) > (0.95 if level < T1 else 1.2)
    distal_arch = mask.array & (core_distance > max_body_distance) & ((local_points[..., 1] > 0.25) | is_lateral)
    if level == C2:  # the dens belongs to the body
        distal_arch &= (np.abs(local_points[..., 0]) > 0.45) | (local_points[..., 1] > 0.7)
    distal_arch = ndimage.binary_propagation(
        distal_arch & (core_distance > max_body_distance + 6), mask=distal_arch
    )  # Exclude end-plate rims.
    if not distal_arch.any():
        return mask.array
    is_connecting = core_distance + ndimage.distance_transform_edt(~distal_arch) < max_body_distance + 2.5
    components, _ = ndimage.label(mask.array & ~distal_arch & ~(is_connecting & (core_distance > radius + 1.5)))
    return components == np.bincount(components[is_central], minlength=2)[1:].argmax() + 1


def _generate_vertebra_examples(kind: ExampleKind, labels: Volume, bodies: Volume | None) -> Iterator[Example]:
    """Yield an example per vertebra of `labels`. Bodies are estimated if `bodies` is None."""
    boxes = {label: box for label, box in find_label_boxes(labels.array, 3).items() if label in LEVELS}
    masks = {label: mask for label, mask in extract_label_masks(labels, boxes).items() if mask.array.sum() > 500}
    cores = {label: find_body_core(mask) for label, mask in masks.items()}
    for label, frame in estimate_local_frames(cores).items():
        mask, has_own_body = masks[label], np.allclose(frame.centre_lps, cores[label].centre_lps)
        if label != C1 and has_own_body:
            body = bodies.array[boxes[label]] == label if bodies else estimate_body_mask(mask, frame, label)
            # A larger estimated body indicates a truncated vertebra, for which the estimate is unreliable.
            if bodies or body.sum() < 0.85 * mask.array.sum():
                yield _make_example(kind, mask, body, frame)


def _generate_slab_examples(labels: Volume) -> Iterator[Example]:
    """Yield an example for each body that is disconnected from its arch, with the bone posterior to it as the arch."""
    bone = labels.array == UNKNOWN_LEVEL
    components, _ = ndimage.label(bone)
    bodies = np.zeros(bone.shape, np.uint8)
    body_component_ids = []
    for component_id, box in enumerate(ndimage.find_objects(components), start=1):
        mask = components[box] == component_id
        is_anterior = bone[box[0], : box[1].start + 5].sum() < 0.5 * mask.sum()
        if mask.sum() > SLAB_BODY_MM3 and is_anterior and mask.shape[0] < 45 and mask.shape[1] < 50:
            body_component_ids.append(component_id)
    for level, component_id in zip(LEVELS[::-1], body_component_ids, strict=False):
        bodies[components == component_id] = level
    masks = extract_label_masks(labels.with_array(bodies))
    for label, frame in estimate_local_frames({label: find_body_core(mask) for label, mask in masks.items()}).items():
        box = labels.grid.get_covering_box(frame.centre_lps + frame.size_mm * np.array([[-1, -1, -0.9], [1, 1.8, 0.6]]))
        arch = labels.crop(box).with_array(bone[box] & (bodies[box] == 0))
        arch.array[arch.array] = frame.to_local(get_mask_points_lps(arch)) @ BACK > 0.75 * frame.size_mm
        body = bodies[box] == label
        yield _make_example(ExampleKind.MR_SLAB, arch.with_array(arch.array | body), body, frame)


def _make_example(kind: ExampleKind, mask: Volume, body: Array, frame: LocalFrame) -> Example:
    """Return the example with the blurred masks of `body` and of the rest of `mask`."""
    masks = [blur_mask(mask.with_array(region), frame).array for region in (body, mask.array & ~body)]
    return Example(kind, np.rint(255 * np.stack(masks)).astype(np.uint8), mask.ijk_to_lps, frame)
