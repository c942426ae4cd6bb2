import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from SpineSynthLib.batch.directory_names import assign_directory_names, sanitise_directory_name
from SpineSynthLib.batch.discovery import find_sources
from SpineSynthLib.errors import InputError
from Testing.helpers import make_noise_volume, write_dicom, write_series


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def count_files_by_source(directory):
    return {
        source.name: len(source.paths)
        for source in find_sources(directory, directory / "out")
        if not source.skip_reason
    }


def test_find_sources_recurses_and_skips_results_and_hidden_files(tmp_path):
    create_empty_files(
        tmp_path, "a.NII.GZ", "b/c/d.mha", "notes.txt", "._a.NII.GZ", ".cache/e.nii", "out/a/review.nii.gz"
    )
    create_empty_files(tmp_path, "old/report.json", "old/vertebrae.nii.gz", "old/review.nii.gz")
    assert count_files_by_source(tmp_path) == {"a.NII.GZ": 1, "b/c/d.mha": 1}


def test_find_sources_follows_links_once_and_lists_broken_link(tmp_path):
    create_empty_files(tmp_path, "elsewhere/a.nii", "in/b.nii")
    for name, target in (("linked", "elsewhere"), ("loop", "in"), ("broken.nii", "absent")):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    assert set(count_files_by_source(tmp_path / "in")) == {"b.nii", "broken.nii", "linked/a.nii"}


def test_dixon_partners_have_skip_reason(tmp_path):
    create_empty_files(tmp_path, "a_W.nii", "a_F.nii", "a_in.nii", "b_F.nii")
    assert [source.name for source in find_sources(tmp_path, tmp_path / "out") if source.skip_reason] == [
        "a_F.nii",
        "a_in.nii",
    ]


def test_bids_discovery_finds_anatomical_images_and_groups_chunks(tmp_path):
    unchunked_name, chunks = "sub-01/anat/sub-01_T2w.nii.gz", "sub-02/ses-a/anat/sub-02_ses-a{}_T2w.nii.gz"
    create_empty_files(
        tmp_path, "dataset_description.json", unchunked_name, chunks.format("_chunk-1"), chunks.format("_chunk-2")
    )
    create_empty_files(tmp_path, "sub-01/dwi/sub-01_dwi.nii.gz", "sub-01/anat/sub-01_part-phase_T2w.nii.gz")
    create_empty_files(tmp_path, f"derivatives/labels/{unchunked_name}", "sub-01/anat/sub-01_dseg.nii.gz")
    assert count_files_by_source(tmp_path) == {unchunked_name: 1, chunks.format(""): 2}
    assert sanitise_directory_name(unchunked_name) == "sub-01_T2w"


def test_dicom_files_are_grouped_by_study_across_directories(tmp_path):
    for number in (1, 2):
        write_series(make_noise_volume(), tmp_path / "Doe", number)
        write_dicom(make_noise_volume(), tmp_path / f"no UID {number}")
        for path in write_dicom(make_noise_volume(), tmp_path / "mixed", StudyInstanceUID=f"1.{number}"):
            path.rename(path.with_name(f"{number}{path.name}"))
    shutil.copytree(tmp_path / "Doe", tmp_path / "Doe copy")
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "IM0").write_bytes((tmp_path / "mixed" / "1IM0").read_bytes()[:400])
    (tmp_path / "voxels.raw").write_bytes(b"\x08\0\0\0" * 999)
    create_empty_files(tmp_path, "empty/a.dcm")
    expected = {"Doe": 20, "Doe copy": 20, "no UID 1": 10, "no UID 2": 10, "mixed/1IM0": 10, "mixed/2IM0": 10}
    assert count_files_by_source(tmp_path) == {**expected, "cut/IM0": 1, "empty/a.dcm": 1}
    assert count_files_by_source(tmp_path / "Doe") == {"Doe": 20}


def test_find_sources_raises_input_error_for_invalid_directories(tmp_path):
    create_empty_files(tmp_path, "notes.txt")
    for directory, output, message_pattern in (
        (".", "out", "contains no"),
        ("notes.txt", "out", "needs a directory"),
        (".", ".", "must differ"),
    ):
        with pytest.raises(InputError, match=message_pattern):
            find_sources(tmp_path / directory, tmp_path / output)


def test_directory_names_are_stable_under_collisions_and_moved_input(tmp_path):
    create_empty_files(tmp_path, ".batch/lock", "one/x", "two/x")
    assert assign_directory_names(["a.nrrd"], tmp_path / "one", tmp_path) == ["a"]
    names = ["A.nii", "a.nii.gz", "a.nrrd", "b/a.nii", "summary.csv.nii"]
    expected = ["A-2", "a-3", "a", "b_a", "summary.csv-2"]
    assert assign_directory_names(names, tmp_path / "one", tmp_path) == expected
    assert assign_directory_names(["a.nrrd"], tmp_path / "two", tmp_path) == ["a-4"]
    assert (
        assign_directory_names(names[::-1], (tmp_path / "one").rename(tmp_path / "moved"), tmp_path) == expected[::-1]
    )


@given(
    st.text(st.characters() | st.sampled_from("/.\\ "), max_size=300) | st.sampled_from(["con.nii", "..", "a\udcff"])
)
def test_sanitise_directory_name_returns_portable_visible_name(name):
    directory_name = sanitise_directory_name(name)
    assert 0 < len(directory_name.encode()) <= 101
    assert not set(directory_name) & set('<>:"/\\|?*\n\0')
    assert directory_name == directory_name.strip(". ")
    assert directory_name != "con"
