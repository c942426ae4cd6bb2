"""Conversion between `vtkPolyData` and the picklable `Mesh`, which is always in LPS."""

import numpy as np
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkPolyData
from vtkmodules.vtkFiltersCore import vtkPolyDataNormals, vtkTriangleFilter

from SpineSynthLib.imaging.meshes import make_polydata
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.scene.worker.messages import Mesh

LPS_SIGNS = np.array([1, 1, 1], np.float32)
RAS_SIGNS = np.array([-1, -1, 1], np.float32)
"""Factors for x, y and z that convert between LPS and the named coordinate system."""


def to_mesh(surface: vtkPolyData, axis_signs: Array = LPS_SIGNS) -> Mesh:
    """Triangulate `surface` and compute its point normals. `axis_signs` gives the coordinate system of `surface`."""
    triangle_filter = vtkTriangleFilter()
    triangle_filter.SetInputData(surface)
    normals_filter = vtkPolyDataNormals()
    normals_filter.SetInputConnection(triangle_filter.GetOutputPort())
    normals_filter.SplittingOff()
    normals_filter.ConsistencyOff()
    normals_filter.Update()
    triangulated = normals_filter.GetOutput()
    return Mesh(
        vtk_to_numpy(triangulated.GetPoints().GetData()) * axis_signs,
        vtk_to_numpy(triangulated.GetPointData().GetNormals()) * axis_signs,
        vtk_to_numpy(triangulated.GetPolys().GetConnectivityArray()).reshape(-1, 3).astype(np.int64),
    )


def to_surface(mesh: Mesh, axis_signs: Array = LPS_SIGNS) -> vtkPolyData:
    """Return `mesh` as a surface in the coordinate system of `axis_signs`."""
    return make_polydata(mesh.points_lps * axis_signs, mesh.faces, mesh.normals_lps * axis_signs)
