import pytest

from SpineSynthLib.atomic_write import TEMPORARY_PREFIX, write_atomically


def test_file_is_replaced_only_when_block_ends(tmp_path):
    (path := tmp_path / "scan.nii.gz").write_text("old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.name.endswith(".nii.gz")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_exception_keeps_old_file_and_removes_temporary_file(tmp_path):
    (path := tmp_path / "state.json").write_text("old")

    def write_and_interrupt():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_directory_is_written_without_files_of_killed_process(tmp_path):
    (tmp_path / f"{TEMPORARY_PREFIX}case" / "stale").mkdir(parents=True)
    with write_atomically(tmp_path / "case") as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "image.npy").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "case", tmp_path / "case" / "image.npy"]
