"""End-to-end tests of the module, with the worker process and the shipped model."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import slicer

from SpineSynthLib.errors import InputError
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.volume import compute_bounding_box
from SpineSynthLib.scene import ROOT
from SpineSynthLib.scene.preview import BonePreview, is_preview_shown
from SpineSynthLib.settings import Settings
from Testing.helpers import make_matrix, make_noise_volume
from Testing.scene.helpers import (
    add_volume,
    click_and_wait,
    get_column_texts,
    get_node_ids,
    get_segment_names,
    get_segment_voxels,
    run_documented_examples,
    save_and_reopen,
    to_ras,
    wait_for_measurements,
)

pytestmark = pytest.mark.slicer

INSTALLED_EXTENSION_SCRIPT = """
import json, sys
from pathlib import Path
from Testing.host import application

sys.path[0] = sys.argv[1]
application.provide_modules()
application.start(Path.cwd())
module = application.load_module(Path(sys.argv[1], "SpineSynth.py"))
panel = application.open_panel(module)
heavy_modules = sorted({"torch", "scipy", "SimpleITK", "matplotlib"} & set(sys.modules))
test = module.SpineSynthTest()
test.runTest()
row_count = panel.ui.vertebraTree.topLevelItemCount
outcome = {"heavy_modules": heavy_modules, "message": test.said, "root": str(module.ROOT), "row_count": row_count}
application.close_panel(panel)
Path("outcome.json").write_text(json.dumps(outcome))
"""


def test_panel_synthesis_correction_and_scene_reload_on_real_scan(panel, data, tmp_path):
    with (data / "manifest.csv").open() as manifest:
        row = next(row for row in csv.DictReader(manifest) if (row["source"], row["split"]) == ("spider", "dev"))
    slicer.modules.volumes.logic().AddArchetypeVolume(str(data / row["image"]), "MR", 0)
    panel.ui.samplesBox.value = 3
    click_and_wait(panel, panel.ui.synthesizeButton)
    results = panel.logic.parameters.get_results()
    assert panel.ui.statusLabel.text.startswith("Done")
    assert len(get_column_texts(panel.ui.vertebraTree, 0)) == len(get_segment_names(results)) >= 5

    panel.ui.nextButton.click()
    spot, editor = results.spots[0], panel.correction.editor
    before = get_segment_voxels(results, spot["vertebra"])
    editor.real.dab(spot["position_ras"], 8)
    painted = get_segment_voxels(results, spot["vertebra"])
    editor.real.dab(spot["position_ras"], 14)
    assert before.sum() < painted.sum() < get_segment_voxels(results, spot["vertebra"]).sum()
    editor.undo()
    assert np.array_equal(get_segment_voxels(results, spot["vertebra"]), painted)
    panel.ui.doneButton.click()
    wait_for_measurements(panel)
    report, ct = results.report, slicer.util.arrayFromVolume(results.syntheticCT).copy()

    save_and_reopen(tmp_path / "scène 脊椎.mrb")
    results = panel.logic.parameters.get_results()
    assert np.array_equal(get_segment_voxels(results, spot["vertebra"]), painted)
    assert np.array_equal(slicer.util.arrayFromVolume(results.syntheticCT), ct)
    assert (results.report, results.spots[0]["done"], results.isMeasured()) == (report, True, True)


def test_documented_examples_run_on_transformed_mr(logic, phantom, phantom_mr, tmp_path, monkeypatch):
    """The MR is stored rotated, and its parent transform restores the orientation."""
    scan = phantom_mr.crop(compute_bounding_box(np.isin(phantom.vertebrae.array, (21, 22, 23)), 4))
    to_world = make_matrix(angles_deg=(90, 0, 30), origin=(40, 0, -70))
    mr = add_volume(scan, "MR")
    mr.ApplyTransformMatrix(slicer.util.vtkMatrixFromArray(np.linalg.inv(to_world)))
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    slicer.util.updateTransformMatrixFromArray(transform, to_world)
    mr.SetAndObserveTransformNodeID(transform.GetID())
    landmarks = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", "Landmarks")
    for label, point in phantom.landmarks.items():
        if label.startswith("L3"):
            landmarks.AddControlPoint(*to_ras(point), label)
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    write_volume(scan, Path("scans", "=1+1 é.nii.gz"))
    Path("scans", "broken.nrrd").write_text("no image")
    logic.parameters.set_settings(Settings(samples=2))

    namespace = {"getNode": slicer.util.getNode}
    previews = []
    show_preview = BonePreview.show

    def record_preview(preview, mesh):
        show_preview(preview, mesh)
        previews.append((mesh, is_preview_shown()))

    monkeypatch.setattr(BonePreview, "show", record_preview)
    run_documented_examples("slicer.md", namespace)

    results, ((preview_mesh, was_shown),) = namespace["results"], previews
    assert (was_shown, is_preview_shown()) == (True, False)
    snapshot, (points_lps, normals_lps, _) = results.get_snapshot(), preview_mesh
    inner_levels, outer_levels = (snapshot.get_levels(points_lps + offset * normals_lps) for offset in (-2, 2))
    assert np.mean(inner_levels > 0) > 0.5 > 0.3 > np.mean(outer_levels > 0)
    body_centre_ras = to_ras(phantom.bodies.grid.to_lps(np.argwhere(phantom.bodies.array == 22)).mean(axis=0))
    centres_ras = to_ras([entry["centre_lps"] for entry in results.report["vertebrae"]])
    assert np.linalg.norm(centres_ras - body_centre_ras, axis=1).min() < 4
    exported = json.loads(Path("results/one/report.json").read_text())
    assert (exported["settings"]["seed"], exported["vertebrae"]) == (1, namespace["report"]["vertebrae"])
    assert json.loads(Path("results/one/validation.json").read_text())["vertebrae"][0]["name"] == "L3"
    with Path("results/all/summary.csv").open(encoding="utf-8-sig") as summary:
        assert sorted(row["status"] for row in csv.DictReader(summary)) == ["edited", "refused"]


def test_synthesize_raises_input_error_and_adds_no_node_for_blank_scan(logic):
    blank = add_volume(make_noise_volume((20, 30, 30)).with_array(np.zeros((20, 30, 30), np.int16)), "Blank")
    before = get_node_ids()
    with pytest.raises(InputError, match="blank"):
        logic.synthesize(blank)
    assert get_node_ids() == before


def test_cmake_installs_all_files_and_installed_extension_passes_self_test(tmp_path):
    build_directory = tmp_path / "build é 脊椎"
    subprocess.run(
        [sys.executable, "-m", "cmake", "-S", ROOT, "-B", build_directory, f"-DSlicer_DIR={ROOT / 'Testing' / 'host'}"],
        check=True,
    )
    module_directory = build_directory / "modules"
    installed_files = {path.relative_to(module_directory) for path in module_directory.rglob("*") if path.is_file()}
    files = [path for directory in ("SpineSynthLib", "Resources") for path in (ROOT / directory).rglob("*.*")]
    source_files = {path.relative_to(ROOT) for path in files if path.suffix != ".pyc" and not path.name.startswith(".")}
    assert installed_files == source_files | set(map(Path, ("SpineSynth.py", "pyproject.toml", "LICENSE", "NOTICE")))

    script = f"import sys; sys.path[0] = {str(ROOT)!r}\n{INSTALLED_EXTENSION_SCRIPT}"
    subprocess.run([sys.executable, "-c", script, module_directory], cwd=tmp_path, check=True)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert (outcome["heavy_modules"], outcome["root"]) == ([], str(module_directory))
    assert outcome["message"].startswith("Passed")
    assert outcome["row_count"] >= 5
