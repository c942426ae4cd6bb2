"""The user's settings and selections, stored in the module's parameter node and saved with the scene."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import slicer

from SpineSynthLib.scene import overlay
from SpineSynthLib.scene.mrml_utils import Node
from SpineSynthLib.scene.result_nodes import Results
from SpineSynthLib.settings import Method, Settings

DEFAULT_OVERLAY, DEFAULT_OPACITY = "review", 0.6


@dataclass(frozen=True)
class Parameters:
    """Typed access to the parameter node `node`."""

    node: Node

    def get_settings(self) -> Settings:
        """Return the stored settings. Unknown keys are ignored, and missing ones get their defaults."""
        field_names = {field.name for field in fields(Settings)}
        stored = json.loads(self.node.GetParameter("Settings") or "{}")
        values: dict[str, Any] = {name: value for name, value in stored.items() if name in field_names}
        values["model"] = Path(values["model"]) if values.get("model") else None
        values["method"] = Method(values.get("method", Settings().method))
        if values.get("device") == "mps":  # Saved by version 0.1.0. Slicer's torch has no 3D convolution on MPS.
            values["device"] = "auto"
        return Settings(**values)

    def set_settings(self, settings: Settings) -> None:
        self.node.SetParameter("Settings", json.dumps(asdict(settings), default=str))

    def get_node_reference(self, role: str) -> Node | None:
        return self.node.GetNodeReference(role)

    def set_node_reference(self, role: str, node: Node | None) -> None:
        self.node.SetNodeReferenceID(role, node.GetID() if node else None)

    def get_results(self) -> Results | None:
        """Return the selected results, if any."""
        segmentation = self.get_node_reference("Results")
        return Results(segmentation) if segmentation else None

    def get_overlay(self) -> tuple[str, float]:
        """Return the name and the opacity of the selected overlay."""
        name = self.node.GetParameter("Overlay") or DEFAULT_OVERLAY
        opacity = float(self.node.GetParameter("Opacity") or DEFAULT_OPACITY)
        return name, opacity

    def show_results(self, results: Results, overlay_name: str | None = None, opacity: float | None = None) -> None:
        """Select `results` in the panel and the views. `overlay_name` and `opacity` default to the stored values."""
        stored_name, stored_opacity = self.get_overlay()
        overlay_name = overlay_name or stored_name
        opacity = stored_opacity if opacity is None else opacity
        overlay.show_overlay(results, overlay_name, opacity)
        if results != self.get_results():
            overlay.hide_other_results(results)
        with slicer.util.NodeModify(self.node):
            self.node.SetParameter("Overlay", overlay_name)
            self.node.SetParameter("Opacity", repr(float(opacity)))
            self.set_node_reference("Results", results.segmentation)
