"""The panel section with the MR selector, the settings and the Synthesize button."""

from dataclasses import replace
from pathlib import Path

import slicer

from SpineSynthLib.scene import operations, overlay
from SpineSynthLib.scene.panel.base_section import BaseSection
from SpineSynthLib.scene.result_nodes import Results
from SpineSynthLib.settings import MAX_SAMPLES, MAX_SEED, MAX_SMOOTHING_MM, Method

DEVICES = ("auto", "cpu", "cuda")
METHODS = (Method.ANATOMY, Method.OTSU)
"""In the order of the items of `deviceBox` and `methodBox`."""


class InputSection(BaseSection):
    def connect_signals(self) -> None:
        ui = self.ui
        ui.samplesBox.maximum, ui.seedBox.maximum, ui.smoothingBox.maximum = MAX_SAMPLES, MAX_SEED, MAX_SMOOTHING_MM
        self.connect_slot(ui.mrSelector, "currentNodeChanged(vtkMRMLNode*)", self._store_nodes)
        self.connect_slot(ui.regionSelector, "currentNodeChanged(vtkMRMLNode*)", self._store_nodes)
        self.connect_slot(ui.regionSelector, "nodeAddedByUser(vtkMRMLNode*)", self._initialise_region)
        for widget, signal in (
            (ui.samplesBox, "valueChanged(int)"),
            (ui.seedBox, "valueChanged(int)"),
            (ui.smoothingBox, "valueChanged(double)"),
            (ui.deviceBox, "currentIndexChanged(int)"),
            (ui.methodBox, "currentIndexChanged(int)"),
            (ui.modelPath, "currentPathChanged(QString)"),
        ):
            self.connect_slot(widget, signal, self._store_settings)
        self.connect_slot(ui.synthesizeButton, "clicked()", self._synthesize)

    def update_widgets(self, results: Results | None) -> None:
        ui, parameters = self.ui, self.logic.parameters
        if mr := parameters.get_node_reference("MR"):
            ui.mrSelector.setCurrentNode(mr)
        ui.regionSelector.setCurrentNode(parameters.get_node_reference("Region"))
        settings = parameters.get_settings()
        ui.samplesBox.value = settings.samples
        ui.seedBox.value = settings.seed
        ui.smoothingBox.value = settings.smoothing_mm
        ui.deviceBox.currentIndex = DEVICES.index(settings.device)
        ui.methodBox.currentIndex = METHODS.index(settings.method)
        if settings.model != self._get_model_path():  # Otherwise Path would strip a slash that is being typed.
            ui.modelPath.currentPath = str(settings.model or "")
        ui.synthesizeButton.enabled = bool(ui.mrSelector.currentNode()) and not self.activity.is_busy

    def _get_model_path(self) -> Path | None:
        return Path(self.ui.modelPath.currentPath) if self.ui.modelPath.currentPath else None

    def _store_nodes(self) -> None:
        parameters = self.logic.parameters
        with slicer.util.NodeModify(parameters.node):
            parameters.set_node_reference("MR", self.ui.mrSelector.currentNode())
            parameters.set_node_reference("Region", self.ui.regionSelector.currentNode())

    def _store_settings(self) -> None:
        ui, parameters = self.ui, self.logic.parameters
        settings = replace(
            parameters.get_settings(),
            samples=ui.samplesBox.value,
            seed=ui.seedBox.value,
            smoothing_mm=ui.smoothingBox.value,
            device=DEVICES[ui.deviceBox.currentIndex],
            method=METHODS[ui.methodBox.currentIndex],
            model=self._get_model_path(),
        )
        parameters.set_settings(settings)

    def _initialise_region(self) -> None:
        """Fit a newly created region to the bounds of the MR."""
        if (region := self.ui.regionSelector.currentNode()) and (mr := self.ui.mrSelector.currentNode()):
            bounds = [0.0] * 6
            mr.GetRASBounds(bounds)
            region.SetCenter([(low + high) / 2 for low, high in zip(bounds[::2], bounds[1::2], strict=True)])
            region.SetSize([high - low for low, high in zip(bounds[::2], bounds[1::2], strict=True)])
            region.CreateDefaultDisplayNodes()
            region.GetDisplayNode().SetFillVisibility(False)

    def _synthesize(self) -> None:
        self._store_nodes()
        mr, region = self.ui.mrSelector.currentNode(), self.ui.regionSelector.currentNode()
        self.activity.start(
            operations.synthesize_results(mr, region, self.logic.parameters.get_settings()), self._on_synthesis_done
        )

    def _on_synthesis_done(self, results: Results) -> str:
        self.logic.parameters.show_results(results)
        overlay.centre_on_spine(results)
        return format_results_summary(results)


def format_results_summary(results: Results) -> str:
    names = [entry["name"] for entry in results.report["vertebrae"]]
    level_range = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
    return f"Done: {level_range}. Spots to check: {len(results.spots)}."
