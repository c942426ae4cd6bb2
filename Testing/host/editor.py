"""A test double of the Segment Editor widget, backed by Slicer's real editor logic and undo history."""

import numpy as np
import slicer
from PySide6.QtWidgets import QPushButton
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonMath import vtkMatrix4x4

from Testing.host.widgets import add_row_layout, qMRMLWidget

EFFECTS = {"Threshold", "Paint", "Draw", "Erase", "Margin", "Hollow", "Smoothing", "Scissors", "Islands"}


class qMRMLSegmentEditorWidget(qMRMLWidget):
    autoShowSourceVolumeNode, maximumNumberOfUndoStates = True, 5

    def __init__(self):
        super().__init__()
        self.logic = slicer.vtkSlicerSegmentEditorLogic()
        self.node = self.scene = self.current_segmentation = None
        self.has_shortcuts = False
        self.logic.SetMRMLScene(slicer.mrmlScene)
        self.logic.SetSegmentationHistory(slicer.vtkSegmentationHistory())

    def setEffectNameOrder(self, names):
        assert set(names) <= EFFECTS
        add_row_layout(self, *(QPushButton(name, minimumWidth=30) for name in names))

    def setMRMLSegmentEditorNode(self, node):
        if node is not self.node:
            self.node = node
            self.logic.SetSegmentEditorNode(node)
            self.observer = node.AddObserver("ModifiedEvent", lambda *_: self.updateWidgetFromMRML())
            self.updateWidgetFromMRML()

    def setMRMLScene(self, scene):
        assert self.node, "the editor needs its node before its scene"
        self.scene = scene
        self.updateWidgetFromMRML()

    def updateWidgetFromMRML(self):
        """As in Slicer, a new segmentation sets the source to its reference volume and selects its first segment."""
        if (
            self.scene
            and not self.scene.IsBatchProcessing()
            and self.node.GetSegmentationNode() is not self.current_segmentation
        ):
            assert not self.autoShowSourceVolumeNode, "the source would replace the MR in the views"
            self.logic.SetMaximumNumberOfUndoStates(self.maximumNumberOfUndoStates)
            segmentation = self.current_segmentation = self.node.GetSegmentationNode()
            if segmentation:
                self.logic.SetSourceVolumeNode(
                    segmentation.GetNodeReference(segmentation.GetReferenceImageGeometryReferenceRole())
                )
                self.logic.SelectFirstSegment(False)

    def setSegmentationNode(self, node):
        self.logic.SetSegmentationNode(node)

    def setActiveEffect(self, effect):
        assert effect is None
        self.node.SetActiveEffectName("")

    def setActiveEffectByName(self, name):
        self.node.SetActiveEffectName(name)

    def currentSegmentID(self):
        return self.logic.GetCurrentSegmentID()

    def saveStateForUndo(self):
        self.logic.SaveStateForUndo()

    def undo(self):
        self.logic.Undo()

    def redo(self):
        self.logic.Redo()

    def installKeyboardShortcuts(self):
        self.has_shortcuts = True

    def uninstallKeyboardShortcuts(self):
        self.has_shortcuts = False

    def removeViewObservations(self):
        pass

    def dab(self, centre_ras, radius_mm):
        """Apply one click of a spherical brush with the active effect, Paint or Erase."""
        logic = self.logic
        mode = {"Paint": logic.ModificationModeAdd, "Erase": logic.ModificationModeRemove}[
            self.node.GetActiveEffectName()
        ]
        logic.ResetModifierLabelmapToDefault()
        image = logic.GetModifierLabelmap()
        image.GetWorldToImageMatrix(matrix := vtkMatrix4x4())
        centre = np.subtract(matrix.MultiplyPoint([*centre_ras, 1])[:3], image.GetExtent()[::2])
        axes = np.ogrid[tuple(slice(size) for size in image.GetDimensions()[::-1])]
        squared_distances = sum(
            ((axis - centre_index) * spacing_mm) ** 2
            for axis, centre_index, spacing_mm in zip(axes, centre[::-1], image.GetSpacing()[::-1], strict=True)
        )
        vtk_to_numpy(image.GetPointData().GetScalars())[:] = (squared_distances <= radius_mm**2).ravel()
        image.Modified()
        logic.SaveStateForUndo()
        logic.ModifySegmentByLabelmap(
            logic.GetSegmentationNode(), logic.GetCurrentSegmentID(), image, mode, False, False
        )
