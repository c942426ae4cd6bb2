import csv

import numpy as np
import pytest

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.training.config import SupervisedConfig
from SpineSynthLib.training.data.preprocessing import Pool, get_source_pool, prepare_case
from SpineSynthLib.training.data.sources import find_sources
from SpineSynthLib.training.data.tissues import Tissue


def find_sources_in(directory):
    return find_sources(SupervisedConfig(output=directory, data=[directory]))


def write_file(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_volume(volume, path)


def test_find_sources_returns_only_train_split(data):
    sources = find_sources_in(data)
    held_out = [line.split(",") for line in (data / "manifest.csv").read_text().splitlines() if ",train," not in line]
    assert not {source.subject for source in sources} & {cell for cells in held_out for cell in cells}
    with (data / "manifest.csv").open(encoding="utf-8") as manifest:
        rows = [row for row in csv.DictReader(manifest) if (row["split"], row["modality"]) == ("train", "MR")]
    expected = {data / row["image"] for row in rows if row["image"]}
    assert expected
    assert {source.image for source in sources if source.image and source.modality == "MR"} == expected


def test_spider_labels_are_converted_to_verse_numbers(phantom, phantom_mr, tmp_path):
    tissue, levels = phantom.case.tissue, phantom.vertebrae.array
    masks = [(levels > 0) & (levels < 25), np.isin(tissue, (Tissue.FLUID, Tissue.CORD)), np.isin(tissue, (7, 8))]
    mask = phantom_mr.with_array(np.select(masks, [25 - levels.astype(int), 100, 201]).astype(np.int16))
    for name in ("1_t2", "2_t2"):
        write_file(phantom_mr, tmp_path / "images" / f"{name}.mha")
        write_file(mask, tmp_path / "masks" / f"{name}.mha")
    (tmp_path / "overview.csv").write_text("new_file_name,num_vertebrae,subset\n1_t2,5,training\n2_t2,5,validation\n")
    (source,) = find_sources_in(tmp_path)
    case = prepare_case(source)
    np.testing.assert_array_equal(case.vertebrae, levels * masks[0])
    assert (case.tissue[tissue == Tissue.NUCLEUS] == Tissue.ANNULUS).all()
    assert (case.tissue[tissue == Tissue.BODY] == Tissue.BODY).mean() > 0.99


def test_find_sources_excludes_verse_test_subset(phantom, tmp_path):
    for subset, name in (("dataset-verse20training", "sub-gl003_dir-ax"), ("dataset-verse20test", "sub-gl004")):
        subject = name.split("_")[0]
        write_file(phantom.ct, tmp_path / subset / "rawdata" / subject / f"{name}_ct.nii.gz")
        write_file(phantom.vertebrae, tmp_path / subset / "derivatives" / subject / f"{name}_seg-vert_msk.nii.gz")
    (source,) = find_sources_in(tmp_path)
    assert (source.subject, get_source_pool(source)) == ("sub-gl003", Pool.CT)
    assert np.unique(prepare_case(source).vertebrae).tolist() == [0, 20, 21, 22, 23, 24, 26]


def test_find_sources_raises_input_error_for_unknown_layout(tmp_path):
    with pytest.raises(InputError, match="SPIDER or the VerSe"):
        find_sources_in(tmp_path)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
def test_manifest_is_read_in_any_letter_case_and_delimiter(tmp_path, delimiter):
    lines = ["Image,Labels,Modality,Label kind,Split,Subject,Source,Sequence", "a.nii,b.nii,MRI,Bodies,Train,a,x,T2"]
    lines += ["c.nii,,mr,,train ,c,x,T1", "d.nii,,ct,,TRAIN,d,x,", "e.nii,,MR,,Dev,e,x,T2"]
    (tmp_path / "manifest.csv").write_text("\n".join(lines).replace(",", delimiter))
    actual = [(source.subject, source.modality, source.label_kind) for source in find_sources_in(tmp_path)]
    assert actual == [("a", "MR", "bodies"), ("c", "MR", ""), ("d", "CT", "")]
    (tmp_path / "manifest.csv").write_text("\n".join(lines).replace("mr", "PET"))
    with pytest.raises(InputError, match="row 3: modality is 'PET'"):
        find_sources_in(tmp_path)
