"""Dependency installation, terminology and device options in a new installation of Slicer."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import slicer

from SpineSynthLib.anatomy.levels import LEVEL_NAMES
from SpineSynthLib.anatomy.terminology import format_terminology_entry, get_level_term
from SpineSynthLib.scene import dependencies, operations
from SpineSynthLib.scene.worker.client import WorkerError
from Testing.host import application
from Testing.scene.helpers import find_worker_processes

pytestmark = pytest.mark.slicer


@pytest.fixture
def missing_packages(monkeypatch):
    names = {"torch"}
    monkeypatch.setattr(slicer.packaging, "pip_check", lambda requirement: requirement.name not in names)
    return names


def test_numpy_downgrade_requires_restart_before_any_job(panel, mr, missing_packages, monkeypatch):
    def install_torch_on_macos(**_):
        missing_packages.clear()
        monkeypatch.setattr(dependencies, "version", {"numpy": "1.26.0"}.get)
        return "torch"

    torch_logic = SimpleNamespace(installTorch=install_torch_on_macos)
    monkeypatch.setitem(sys.modules, "PyTorchUtils", SimpleNamespace(PyTorchUtilsLogic=lambda: torch_logic))
    for _ in range(2):
        panel.ui.synthesizeButton.click()
        assert not panel.activity.is_busy
        assert application.dialogs.pop()[0].startswith("Restart Slicer")


def test_self_test_offers_installation_before_importing_torch(module, missing_packages, monkeypatch):
    for name in ("scene.self_test", "training.phantom", "training.augmentation.mr_acquisition"):
        monkeypatch.delitem(sys.modules, f"SpineSynthLib.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(WorkerError, match="Install the PyTorch extension"):
        module.SpineSynthTest().runTest()


def test_terminology_entry_of_every_level_resolves_in_slicer(logic):
    terminologies = slicer.modules.terminologies.logic()
    for label in LEVEL_NAMES:
        entry = slicer.vtkSlicerTerminologyEntry()
        assert terminologies.DeserializeTerminologyEntry(format_terminology_entry(label), entry)
        category, term = entry.GetCategoryObject(), get_level_term(label)
        codes = (category.GetCodingSchemeDesignator(), category.GetCodeValue(), term.scheme, term.value)
        assert entry.GetTerminologyContextName() in terminologies.FindTerminologyNames(*codes, "", "", [])


def test_mps_device_is_not_offered_and_loads_as_auto(logic, panel):
    device_box = panel.ui.deviceBox.real
    assert not any("MPS" in device_box.itemText(index) for index in range(device_box.count()))
    logic.parameters.node.SetParameter("Settings", json.dumps({"device": "mps", "samples": 7}))
    assert logic.parameters.get_settings().device == "auto"
    assert (panel.ui.deviceBox.currentText, panel.ui.samplesBox.value) == ("Automatic", 7)


def test_missing_packages_are_installed_after_confirmation_with_bundled_versions_pinned(panel, mr, monkeypatch):
    operations.get_worker().stop()
    calls = []
    install_results = [None, "torch"]  # The user first declines, then accepts.
    monkeypatch.setattr(
        slicer.packaging, "pip_check", lambda requirement: requirement.name not in ("torch", "safetensors", "vtk")
    )
    panel.ui.synthesizeButton.click()
    assert "Install the PyTorch extension" in application.dialogs.pop()[0]

    def install_torch(askConfirmation, torchVersionRequirement):
        calls.append((askConfirmation, torchVersionRequirement))
        return install_results.pop(0)

    def pip_ensure(requirements, constraints, requester):
        calls.append(([requirement.name for requirement in requirements], constraints.read_text().split()))

    torch_utils = SimpleNamespace(PyTorchUtilsLogic=lambda: SimpleNamespace(installTorch=install_torch))
    monkeypatch.setitem(sys.modules, "PyTorchUtils", torch_utils)
    monkeypatch.setattr(slicer.packaging, "pip_ensure", pip_ensure, raising=False)
    panel.ui.synthesizeButton.click()
    assert "cannot run without" in application.dialogs.pop()[0]
    assert not find_worker_processes()
    panel.ui.synthesizeButton.click()
    assert panel.activity.is_busy
    assert calls[:2] == [(True, ">=2.2")] * 2
    assert calls[2][0] == ["safetensors"]
    assert f"numpy=={np.__version__}" in calls[2][1]
    panel.ui.cancelButton.click()
