import json
import os
from itertools import count
from pathlib import Path
from threading import Thread

import pytest

from SpineSynthLib.errors import InputError
from SpineSynthLib.reporting.output_directory import (
    ResultOrigin,
    ResultState,
    get_result_state,
    open_staging_directory,
    publish_results,
    remove_staging_directories,
)
from SpineSynthLib.reporting.report_schema import get_warnings
from SpineSynthLib.warning_codes import WarningCode, make_warning
from Testing.host.file_locks import lock_file


def publish_files(directory, files, fail=False, origin=ResultOrigin.RUN):
    with open_staging_directory(directory) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)
        if fail:
            raise InputError("refused")
        publish_results(staging_directory, directory, report := {"warnings": [], "warning_codes": []}, origin)
    return report


def read_file_contents(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path != directory / "report.json"]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def test_publish_replaces_previous_result_and_preserves_unrelated_files(tmp_path):
    publish_files(tmp_path, {"labels": "old", "models/L4.stl": "old"})
    (tmp_path / "models" / "implant.stl").write_text("user file")
    assert publish_files(tmp_path, {"labels": "new"})["warnings"] == []
    assert read_file_contents(tmp_path) == {"labels": "new", "models/implant.stl": "user file"}


@pytest.mark.parametrize(
    ("user_file", "message"), [("models", "file named models"), ("ct/notes", "directory named ct")]
)
def test_publish_with_conflicting_path_leaves_previous_result_unchanged(tmp_path, user_file, message):
    publish_files(tmp_path, {"labels": "old"})
    (tmp_path / user_file).parent.mkdir(exist_ok=True)
    (tmp_path / user_file).write_text("user file")
    with pytest.raises(InputError, match=message):
        publish_files(tmp_path, {"ct": "new", "labels": "new", "models/L4.stl": "new"})
    assert read_file_contents(tmp_path) == {"labels": "old", user_file: "user file"}
    assert get_result_state(tmp_path) == ResultState.AS_WRITTEN


def test_publish_archives_each_edit_in_new_directory(tmp_path):
    for correction in ("first", "second"):
        (tmp_path / "labels").write_text(correction)
        report = publish_files(tmp_path, {"labels": "new"})
    assert read_file_contents(tmp_path) == {"labels": "new", "kept-1/labels": "first", "kept-2/labels": "second"}
    assert get_warnings(report) == [make_warning(WarningCode.FILES_ARCHIVED, directory_name="kept-2")]


def test_publish_archives_foreign_report(tmp_path):
    (tmp_path / "report.json").write_text("[1]")
    publish_files(tmp_path, {"labels": "new"})
    assert read_file_contents(tmp_path)["kept-1/report.json"] == "[1]"


def test_publish_ignores_recorded_paths_outside_output_directory(tmp_path):
    report = publish_files(directory := tmp_path / "results", {"labels": "same"})
    (tmp_path / "outside").write_text("same")
    (directory / "report.json").write_text(json.dumps({"files": {"../outside": report["files"]["labels"]}}))
    publish_files(directory, {"labels": "new"})
    assert (tmp_path / "outside").read_text() == "same"


def test_publish_archives_edited_report(tmp_path):
    report = publish_files(tmp_path, {"labels": "old"})
    (tmp_path / "report.json").write_text(edited := json.dumps({**report, "warnings": ["L4 is L5"]}))
    assert get_result_state(tmp_path) == ResultState.EDITED
    publish_files(tmp_path, {"labels": "new"})
    assert read_file_contents(tmp_path) == {"labels": "new", "kept-1/report.json": edited}


@pytest.mark.parametrize(
    ("first_origin", "second_origin"),
    [
        (ResultOrigin.SAVED, ResultOrigin.SAVED),
        (ResultOrigin.SAVED, ResultOrigin.RUN),
        (ResultOrigin.LABELS, ResultOrigin.RUN),
    ],
)
def test_publish_archives_complete_result_of_saved_or_different_origin(tmp_path, first_origin, second_origin):
    publish_files(tmp_path, {"labels": "edited", "models/L4.stl": "edited"}, origin=first_origin)
    publish_files(tmp_path, {"labels": "new"}, origin=second_origin)
    assert (tmp_path / "kept-1" / "labels").read_text() == "edited"
    assert get_result_state(tmp_path / "kept-1") == ResultState.AS_WRITTEN


def test_result_state_with_missing_file_is_unfinished_unless_edited(tmp_path):
    publish_files(tmp_path, {"labels": "old", "ct": "old"})
    (tmp_path / "ct").unlink()
    assert get_result_state(tmp_path) == ResultState.UNFINISHED
    (tmp_path / "labels").write_text("edited")
    assert get_result_state(tmp_path) == ResultState.EDITED


def test_interrupted_publish_leaves_consistent_state_and_is_recoverable(tmp_path, monkeypatch):
    new_files, original_replace = {"labels": "new", "ct": "new", "models/L5.stl": "new"}, Path.replace
    for move_count in range(5):
        publish_files(directory := tmp_path / str(move_count), {"labels": "old", "ct": "old", "models/L4.stl": "old"})

        def replace_or_interrupt(source, target, remaining_moves=count(move_count, -1)):  # noqa: B008
            if next(remaining_moves) == 0:
                raise KeyboardInterrupt
            original_replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            with pytest.raises(KeyboardInterrupt):
                publish_files(directory, new_files)
        assert get_result_state(directory) == (ResultState.UNFINISHED if move_count else ResultState.AS_WRITTEN)
        (directory / ".unfinished-killed").mkdir()
        (directory / ".unfinished-killed" / "ct").touch()
        remove_staging_directories(directory)
        publish_files(directory, new_files)
        assert read_file_contents(directory) == new_files


def test_concurrent_publishers_take_turns(tmp_path, monkeypatch):
    """The second publisher starts while the first is moving its files, and must not see or change them."""
    original_replace, second = Path.replace, Thread(target=publish_files, args=(tmp_path, {"ct": "2", "labels": "2"}))

    def replace_and_start_second(source, target):
        original_replace(source, target)
        if target.name == "ct" and second.ident is None:
            second.start()
            second.join(timeout=0.3)

    monkeypatch.setattr(Path, "replace", replace_and_start_second)
    publish_files(tmp_path, {"ct": "1", "labels": "1"})
    second.join()
    assert read_file_contents(tmp_path) == {"ct": "2", "labels": "2"}
    assert get_result_state(tmp_path) == ResultState.AS_WRITTEN


def test_staging_raises_input_error_for_non_utf8_path(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        publish_files(tmp_path / "M\udcfcller", {"labels": "new"})


def test_error_during_staging_leaves_output_directory_unchanged(tmp_path):
    publish_files(tmp_path, {"labels": "old"})
    for directory in (tmp_path, tmp_path / "new" / "deeper"):
        with pytest.raises(InputError):
            publish_files(directory, {"labels": "new"}, fail=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["labels", "report.json"]
    assert read_file_contents(tmp_path) == {"labels": "old"}


def test_staging_directory_is_not_created_owner_only(tmp_path, monkeypatch):
    """On Windows, `os.mkdir` turns mode 0o700 into an ACL that the published files would keep."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: (modes.append(mode), mkdir(path, mode)))
    publish_files(tmp_path, {"labels": "new"})
    assert set(modes) == {0o777}


@pytest.mark.parametrize("locked_name", ["vertebrae.csv", "validation.csv"])
def test_locked_file_leaves_previous_result_complete(tmp_path, monkeypatch, locked_name):
    publish_files(tmp_path, {"labels": "old", "vertebrae.csv": "old"})
    for name in ("validation.json", "validation.csv"):
        (tmp_path / name).write_text("old")
    expected = read_file_contents(tmp_path)
    lock_file(monkeypatch, tmp_path / locked_name)
    with pytest.raises(PermissionError, match=f"{locked_name} is open in another program"):
        publish_files(tmp_path, {"labels": "new", "vertebrae.csv": "new"})
    assert (read_file_contents(tmp_path), get_result_state(tmp_path)) == (expected, ResultState.AS_WRITTEN)
