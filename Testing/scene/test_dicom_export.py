"""The patient, study and frame of reference of DICOM that is exported from the scene."""

import numpy as np
import pydicom
import pytest
import slicer
import vtk

from SpineSynthLib.errors import InputError
from SpineSynthLib.scene.result_loader import load_results_into_scene
from SpineSynthLib.scene.transform_tracking import get_transform_tracker
from SpineSynthLib.scene.worker.coroutines import run_to_completion
from SpineSynthLib.warning_codes import WarningCode
from Testing.helpers import make_matrix, make_noise_volume, write_dicom
from Testing.scene.helpers import (
    add_volume,
    click_and_wait,
    make_linear_transform,
    set_parent_transform,
    transform_point_to_world,
)

pytestmark = pytest.mark.slicer

STUDY_UID, FRAME_UID = "1.2.3.4", "1.2.3.5"
TRANSLATION = make_matrix(origin=(10, 20, 30))


@pytest.fixture
def acquisition_transform(mr, tmp_path):
    """Make `mr` a volume from the DICOM database, under a grid transform like that of DICOMScalarVolumePlugin."""
    paths = write_dicom(make_noise_volume(), tmp_path / "mr", StudyInstanceUID=STUDY_UID, FrameOfReferenceUID=FRAME_UID)
    slicer.dicomDatabase.real["1.2.3"] = str(paths[0])
    mr.SetAttribute("DICOM.instanceUIDs", "1.2.3 1.2.4")
    displacements = vtk.vtkImageData()
    displacements.SetDimensions(2, 2, mr.GetImageData().GetDimensions()[2])
    displacements.AllocateScalars(vtk.VTK_DOUBLE, 3)
    displacements.GetPointData().GetScalars().Fill(0.002)
    transform = slicer.vtkOrientedGridTransform()
    transform.SetDisplacementGridData(displacements)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode", f"{mr.GetName()} acquisition transform")
    node.SetAndObserveTransformToParent(transform)
    mr.SetAndObserveTransformNodeID(node.GetID())
    return node


@pytest.mark.parametrize("case", ["acquisition transform", "user transform", "scene of version 0.1.0"])
def test_export_keeps_patient_and_only_a_valid_frame_of_reference(
    logic, mr, acquisition_transform, phantom_mr, perfect, tmp_path, case
):
    if case == "user transform":
        set_parent_transform(acquisition_transform, make_linear_transform(TRANSLATION))
    results = run_to_completion(load_results_into_scene(mr, phantom_mr.grid, perfect))
    if case == "scene of version 0.1.0":
        for key in ("DicomInstance", "HadUserTransform"):
            results.segmentation.RemoveAttribute(f"SpineSynth.{key}")
    report = logic.export(results, tmp_path / "output", dicom=True)
    dataset = pydicom.dcmread(tmp_path / "output" / "dicom" / "vertebrae.dcm")
    assert (dataset.PatientName, dataset.PatientID, dataset.StudyInstanceUID) == ("Doe^Jane", "ID4711", STUDY_UID)
    assert dataset.FrameOfReferenceUID.is_valid
    assert (dataset.FrameOfReferenceUID == FRAME_UID) == (case == "acquisition transform")
    assert WarningCode.GENERATED_PATIENT_ID not in report["warning_codes"]


def test_results_follow_a_linear_transform_above_the_acquisition_transform(
    mr, acquisition_transform, phantom_mr, perfect
):
    results = run_to_completion(load_results_into_scene(mr, phantom_mr.grid, perfect))
    set_parent_transform(acquisition_transform, make_linear_transform(TRANSLATION))
    get_transform_tracker().update()
    assert transform_point_to_world(results.segmentation, np.zeros(3)) == pytest.approx(TRANSLATION[:3, 3])


def test_export_warns_of_generated_patient_id_for_mr_outside_dicom_database(logic, results, tmp_path):
    assert WarningCode.GENERATED_PATIENT_ID in logic.export(results, tmp_path, dicom=True)["warning_codes"]


def test_label_map_export_raises_input_error_for_dicom_and_panel_ignores_the_option(logic, panel, phantom, tmp_path):
    results = logic.resultsOf(add_volume(phantom.vertebrae, "Labels", "vtkMRMLLabelMapVolumeNode"))
    with pytest.raises(InputError, match="DICOM export needs the synthetic CT"):
        logic.export(results, tmp_path, dicom=True)
    assert not list(tmp_path.iterdir())
    panel.ui.dicomCheck.checked = True  # As left by an earlier result; the check box is disabled for this one.
    logic.parameters.show_results(results)
    panel.ui.exportPath.currentPath = str(tmp_path)
    click_and_wait(panel, panel.ui.exportButton)
    assert (tmp_path / "report.json").is_file()
