from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from SpineSynthLib.anatomy.label_maps import extract_label_masks, find_label_boxes
from SpineSynthLib.anatomy.local_frames import estimate_local_frames, find_body_core
from SpineSynthLib.anatomy.morphometry.spine_model import fit_spine_model
from SpineSynthLib.anatomy.partition.cut_surface import POSTERIOR_OFFSET_CELLS, extract_body_mask
from SpineSynthLib.anatomy.partition.input_grid import compute_occupancy
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.training.partition.batch_sampler import BatchSampler
from SpineSynthLib.training.partition.examples import ExampleKind, estimate_body_mask, generate_examples
from SpineSynthLib.training.partition.trainer import PartitionConfig, train_partition
from Testing.helpers import compute_dice_score


@pytest.fixture(scope="module")
def examples(phantom, tmp_path_factory):
    """Return the examples of a manifest whose excluded rows name a missing file."""
    data_directory = tmp_path_factory.mktemp("data")
    write_volume(phantom.vertebrae, data_directory / "whole.nii.gz")
    write_volume(phantom.bodies, data_directory / "bodies.nii.gz")
    rows = [
        "labels,label_kind,modality,split,subject",
        "whole.nii.gz,whole,CT,train,a",
        "bodies.nii.gz,bodies,MR,train,b",
        "absent.nii.gz,whole,CT,dev,c",
        "absent.nii.gz,whole,CT,look,d",
        "absent.nii.gz,subregions,CT,train,e",
        "absent.nii.gz,whole,CT,train,e",
    ]
    (data_directory / "manifest.csv").write_text("\n".join(rows))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("SpineSynthLib.training.partition.examples.PHANTOM_COUNT", 1)
        monkeypatch.setattr("SpineSynthLib.training.partition.examples.make_phantom", lambda spec: phantom)
        return list(generate_examples(data_directory))


def test_generate_examples_reads_only_train_rows_of_subjects_without_subregions(examples):
    expected = [ExampleKind.CT] * 5 + [ExampleKind.MR_BODY] * 5 + [ExampleKind.PHANTOM] * 5
    assert [example.kind for example in examples] == expected


def test_estimate_body_mask_matches_phantom_body(phantom):
    masks, boxes = extract_label_masks(phantom.vertebrae), find_label_boxes(phantom.vertebrae.array, 2)
    frame = estimate_local_frames({label: find_body_core(masks[label]) for label in (21, 22, 23)})[22]
    assert compute_dice_score(estimate_body_mask(masks[22], frame, 22), phantom.bodies.array[boxes[22]] == 22) > 0.98


def test_batch_sampler_views_are_centred_like_inference_input(examples, phantom):
    views = BatchSampler(examples[2:3], seed=0).sample_batch(150, corrupted=False)
    occupancy = compute_occupancy(extract_label_masks(phantom.vertebrae)[22], examples[2].frame).array
    cells = np.indices(occupancy.shape).reshape(3, -1).T
    centroids = [
        np.average(cells, axis=0, weights=weights.ravel()) for weights in (views.sum((0, 1)).numpy(), occupancy)
    ]
    assert centroids[0] == pytest.approx(centroids[1], abs=0.5)


def count_misclassified_voxels(model, cuts, reference_bodies):
    """Return the number of vertebra voxels that `cuts` assign differently from the label map `reference_bodies`."""
    error_count = 0
    for label, cut in cuts.items():
        mask = model.masks[label]
        reference = resample_volume(reference_bodies, mask.grid, sitk.sitkNearestNeighbor).array == label
        error_count += np.count_nonzero(extract_body_mask(mask, cut).array != reference)
    return error_count


@pytest.mark.slow
def test_train_partition_outperforms_best_constant_plane(examples, phantom, tmp_path):
    weights_path = tmp_path / "partition.safetensors"
    exact_examples = [example for example in examples if example.kind != ExampleKind.CT]
    train_partition(exact_examples, weights_path, PartitionConfig(steps=50, shape_steps=20))
    scanned = phantom.vertebrae.with_array(np.ones(phantom.vertebrae.array.shape, bool))
    model = fit_spine_model(phantom.vertebrae, scanned, weights_path)
    baseline_errors = []
    for height in np.arange(16, 24, 0.5):
        planes = {label: replace(cut, heights=np.full_like(cut.heights, height)) for label, cut in model.cuts.items()}
        baseline_errors.append(count_misclassified_voxels(model, planes, phantom.bodies))
    # The offset adapts the cuts to outlines drawn on MR; the phantom's exact bodies need none.
    cuts = {label: replace(cut, heights=cut.heights - POSTERIOR_OFFSET_CELLS) for label, cut in model.cuts.items()}
    assert count_misclassified_voxels(model, cuts, phantom.bodies) < 0.5 * min(baseline_errors)
