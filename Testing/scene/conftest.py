"""Fixtures that run the module on the stand-in for the Slicer application."""

from dataclasses import replace

import numpy as np
import pytest
import slicer

from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.reporting.report_schema import make_warning_fields, merge_report
from SpineSynthLib.scene.worker.messages import SynthesisRequest
from SpineSynthLib.settings import Settings
from SpineSynthLib.warning_codes import WarningCode, make_warning
from Testing.host import application, pythonqt

application.provide_modules()

from SpineSynthLib.scene import operations  # noqa: E402
from SpineSynthLib.scene.result_loader import load_results_into_scene  # noqa: E402
from SpineSynthLib.scene.worker.coroutines import run_to_completion  # noqa: E402
from Testing.helpers import make_ball_mask  # noqa: E402
from Testing.scene.helpers import SPOT_RADII_MM, add_volume  # noqa: E402


@pytest.fixture(scope="session")
def module(tmp_path_factory):
    application.start(tmp_path_factory.mktemp("Slicer é 脊椎 ٣"))
    yield application.load_module()
    operations.get_worker().stop()


@pytest.fixture
def logic(module):
    """The logic on an empty scene. Tests share the worker process, to save its start-up time."""
    yield module.SpineSynthLogic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations.get_worker(), "stop", lambda: None)
        slicer.mrmlScene.Clear(0)
    slot_errors, dialogs = pythonqt.slot_errors.copy(), application.dialogs.copy()
    pythonqt.slot_errors.clear()
    application.dialogs.clear()
    assert (slot_errors, dialogs) == ([], [])


@pytest.fixture
def panel(module, logic):
    widget = application.open_panel(module)
    yield widget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations.get_worker(), "stop", lambda: None)
        application.close_panel(widget)


@pytest.fixture(scope="session")
def perfect(phantom, phantom_mr):
    """The `SynthesisResponse` of a network that predicts the phantom exactly, and is uncertain at `SPOT_RADII_MM`."""
    from SpineSynthLib import measuring, pipeline
    from SpineSynthLib.scene.worker import handlers

    labels = phantom.vertebrae.with_array(phantom.vertebrae.array.astype(np.uint8))
    bone_mask = labels.array > 0
    bone_probability = bone_mask.astype(np.float32)
    for landmark, radius_mm in SPOT_RADII_MM.items():
        bone_probability[make_ball_mask(labels.grid, phantom.landmarks[landmark], radius_mm)] = (
            0.3 if landmark.startswith("L4") else 0.7
        )
    present_labels = np.unique(labels.array)[1:].tolist()
    scanned = np.ones(bone_mask.shape, bool)
    metadata = measuring.SegmentationMetadata(
        scanned=labels.with_array(scanned),
        confidence=dict.fromkeys(present_labels, 0.9),
        uncertain_levels=frozenset(present_labels[:-1]),
        votes=labels.with_array(np.where(bone_mask, np.uint32(0xFF), np.uint32(0))),
        sample_count=8,
    )
    spine = measuring.measure_spine(labels, metadata)
    ct = np.where(bone_mask, 400, phantom.ct.array.clip(max=40)).astype(np.float32)
    epistemic = np.where(bone_probability % 1 > 0, np.float32(60), np.float32(4))
    arrays = (phantom_mr.array, ct, epistemic, 2 * epistemic, bone_probability, scanned)
    warnings = [
        make_warning(WarningCode.UNKNOWN, message="About the scan."),
        make_warning(WarningCode.LEVEL_COUNT_UNCERTAIN, reason="a test reason"),
    ]
    run_metadata = {**make_warning_fields(warnings), "settings": {"samples": 8}}
    volumes = [labels.with_array(array) for array in arrays]
    result = pipeline.Result(*volumes, spine, merge_report(run_metadata, spine.report), run_metadata)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "process", lambda *_, **__: result)
        response = handlers.handle_request(SynthesisRequest(phantom_mr, Settings()), ignore_progress, None)
    spots = {(spot["label"], spot["missed"]): spot for spot in reversed(response.spots)}
    return replace(response, spots=[spots[key] for key in ((21, True), (23, False), (24, True))])


@pytest.fixture
def mr(logic, phantom_mr):
    return add_volume(phantom_mr, "Doe_Jane")


@pytest.fixture
def results(logic, mr, phantom_mr, perfect):
    loaded_results = run_to_completion(load_results_into_scene(mr, phantom_mr.grid, perfect))
    logic.parameters.show_results(loaded_results)
    return loaded_results
