"""The colour table for uncertainty and distance, and colour legends."""

import numpy as np
import slicer

from SpineSynthLib.reporting.colour_maps import HEAT_COLOUR_STOPS
from SpineSynthLib.scene.mrml_utils import ROLE_ATTRIBUTE, Node, add_node

HEAT_ROLE = "heat"
COLOUR_COUNT = 256


def get_heat_colour_table() -> Node:
    """Return the scene's heat colour table, which is created on first use and saved with the scene."""
    for table in slicer.util.getNodesByClass("vtkMRMLColorTableNode"):
        if table.GetAttribute(ROLE_ATTRIBUTE) == HEAT_ROLE:
            return table
    stops = np.array(HEAT_COLOUR_STOPS[1:]) / 255  # The first stop is black, which is invisible over an MR.
    positions = np.linspace(0, len(stops) - 1, COLOUR_COUNT)
    colours = np.column_stack([np.interp(positions, range(len(stops)), channel) for channel in stops.T])
    table = add_node("vtkMRMLColorTableNode", "SpineSynth heat", HEAT_ROLE)
    with slicer.util.NodeModify(table):
        table.SetTypeToUser()
        table.SetHideFromEditors(False)  # The Save dialog omits hidden nodes.
        table.SetNumberOfColors(COLOUR_COUNT)
        for index, colour in enumerate(colours.tolist()):
            table.SetColor(index, str(index), *colour, 1)
    return table


def add_legend(node: Node, title: str, label_format: str = "%.0f") -> Node:
    """Add a colour legend to `node` and return its display node. `label_format` is a printf format."""
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(node)
    with slicer.util.NodeModify(legend):
        legend.SetTitleText(title)
        legend.SetLabelFormat(label_format)
    return legend
