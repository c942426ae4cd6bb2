import numpy as np
import pytest
import torch
from scipy import ndimage

from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.synthesis.bone_network import load_bone_network
from SpineSynthLib.training.bone.examples import map_to_young_bone, prepare_labelled_ct, sample_example

MANIFEST_HEADER = "image,labels,label_kind,modality,split,source,subject,sequence\n"


def write_data_directory(directory, phantom, split):
    write_volume(phantom.vertebrae.with_array(phantom.case.hu), directory / "ct.nii.gz")
    write_volume(phantom.vertebrae, directory / "labels.nii.gz")
    (directory / "manifest.csv").write_text(f"{MANIFEST_HEADER}ct.nii.gz,labels.nii.gz,whole,CT,{split},phantom,1,\n")


@pytest.mark.slow
def test_train_bone_command_beats_best_constant_hu(spinesynth, phantom, tmp_path):
    write_data_directory(tmp_path, phantom, "train")
    path = tmp_path / "bone.safetensors"
    assert spinesynth("train-bone", tmp_path, "-o", path, "--steps", 100, "--examples", 8)[0] == 0

    rng, network = np.random.default_rng(1), load_bone_network(path)
    example = sample_example(
        prepare_labelled_ct(phantom.vertebrae.with_array(phantom.case.hu), phantom.vertebrae, rng), rng
    )
    with torch.inference_mode():
        encoded = network.encode_context(torch.from_numpy(example.context)[None])[0]
        hu, _ = network(encoded, torch.from_numpy(example.indices_zyx), torch.from_numpy(example.voxels))
    in_bone = example.occupancy > 0.5
    expected = example.young_hu[in_bone]
    assert np.abs(hu.numpy()[in_bone] - expected).mean() < 0.9 * np.abs(np.median(expected) - expected).mean()


def test_train_bone_command_refuses_data_without_train_split(spinesynth, phantom, tmp_path):
    write_data_directory(tmp_path, phantom, "dev")
    status, _, error = spinesynth("train-bone", tmp_path, "-o", tmp_path / "bone.safetensors")
    assert status == 2
    assert "no training CT" in error


def test_map_to_young_bone_raises_osteoporotic_marrow(phantom):
    mask, body_mask = phantom.vertebrae.array > 0, phantom.bodies.array > 0
    young = map_to_young_bone(phantom.case.hu.astype(np.float32) - 140 * mask, mask, body_mask)
    assert young[ndimage.distance_transform_edt(body_mask) > 4].mean() == pytest.approx(235, abs=10)
