"""Triangle meshes of labels and masks, in LPS mm. Imports neither SciPy nor SimpleITK."""

import errno
from pathlib import Path

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkImageData, vtkPolyData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D, vtkWindowedSincPolyDataFilter
from vtkmodules.vtkIOGeometry import vtkSTLWriter

from SpineSynthLib.imaging.volume import Array, Volume, compute_bounding_box

PASS_BAND = 0.05
DISPLACEMENT_FRACTION, MAX_DISPLACEMENT_VOXELS = 0.96, 0.75
STL_HEADER = "SpineSynth: research use only. SPACE=LPS"


def extract_label_surface(labels: Volume, label: int) -> vtkPolyData:
    """Return the surface of the voxels that equal `label`; see `extract_mask_surface`."""
    return extract_mask_surface(labels.with_array(labels.array == label))


def extract_mask_surface(mask: Volume) -> vtkPolyData:
    """Return the smoothed surface of a non-empty boolean `mask`, with outward faces, closed at the image border."""
    cropped = mask.crop(compute_bounding_box(mask.array))
    padded = np.pad(cropped.array, 1).view(np.uint8)
    image = vtkImageData()
    image.SetDimensions(*padded.shape[::-1])
    image.SetOrigin(-1, -1, -1)
    image.GetPointData().SetScalars(numpy_to_vtk(padded.ravel()))

    contour = vtkFlyingEdges3D()
    contour.SetInputData(image)
    contour.SetValue(0, 0.5)
    contour.ComputeNormalsOff()
    contour.ComputeScalarsOff()
    smoother = vtkWindowedSincPolyDataFilter()
    smoother.SetInputConnection(contour.GetOutputPort())
    smoother.SetNumberOfIterations(25)
    smoother.SetPassBand(PASS_BAND)
    smoother.NormalizeCoordinatesOn()
    smoother.Update()

    surface: vtkPolyData = smoother.GetOutput()
    points, faces = get_points_and_faces(surface)
    # Limit the displacements: smoothing collapses small components, and coincident points make an STL non-manifold.
    contour_points = get_points_and_faces(contour.GetOutput())[0]
    displacements = points - contour_points
    displacements *= MAX_DISPLACEMENT_VOXELS / np.linalg.norm(displacements, axis=1, keepdims=True).clip(
        MAX_DISPLACEMENT_VOXELS / DISPLACEMENT_FRACTION
    )
    points[:] = cropped.grid.to_lps((contour_points + displacements)[:, ::-1])
    if np.linalg.det(cropped.ijk_to_lps) < 0:
        faces[:] = faces[:, ::-1].copy()
    surface.GetPoints().Modified()
    return surface


def triangulate_point_grid(points_lps: Array) -> vtkPolyData:
    """Return an open triangle mesh through `points_lps`, of shape (rows, columns, 3)."""
    indices = np.arange(points_lps[..., 0].size).reshape(points_lps.shape[:2])
    top_left, top_right = indices[:-1, :-1], indices[:-1, 1:]
    bottom_left, bottom_right = indices[1:, :-1], indices[1:, 1:]
    faces = np.stack([top_left, top_right, bottom_right, top_left, bottom_right, bottom_left], axis=-1)
    return make_polydata(points_lps.reshape(-1, 3), faces.reshape(-1, 3))


def make_polydata(points: Array, faces: Array, normals: Array | None = None) -> vtkPolyData:
    """Return a triangle mesh with copies of `points` (n, 3), point indices `faces` (m, 3) and `normals` (n, 3)."""
    vtk_points, triangles, surface = vtkPoints(), vtkCellArray(), vtkPolyData()
    vtk_points.SetData(numpy_to_vtk(points, deep=True))
    triangles.SetData(3, numpy_to_vtkIdTypeArray(faces.astype(np.int64, copy=False).ravel(), deep=True))
    surface.SetPoints(vtk_points)
    surface.SetPolys(triangles)
    if normals is not None:
        vtk_normals = numpy_to_vtk(normals, deep=True)
        vtk_normals.SetName("Normals")
        surface.GetPointData().SetNormals(vtk_normals)
    return surface


def get_points_and_faces(surface: vtkPolyData) -> tuple[Array, Array]:
    """Return views of the points (n, 3) and of the triangles' point indices (m, 3) of `surface`."""
    faces = vtk_to_numpy(surface.GetPolys().GetConnectivityArray())
    return vtk_to_numpy(surface.GetPoints().GetData()), faces.reshape(-1, 3)


def write_stl(surface: vtkPolyData, path: Path) -> None:
    """Write `surface` as binary STL. The header declares LPS coordinates, which 3D Slicer reads."""
    writer = vtkSTLWriter()
    writer.SetInputData(surface)
    writer.SetFileName(str(path))
    writer.SetFileTypeToBinary()
    writer.SetHeader(STL_HEADER)
    writer.Update()  # Unlike `Write`, it releases the GIL.
    if writer.GetErrorCode():
        raise OSError(errno.EIO, "the surface could not be written")
