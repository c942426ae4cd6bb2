"""Connected components of large 3D masks."""

import SimpleITK as sitk

from SpineSynthLib.imaging.volume import Array


def label_components(mask: Array, *, is_fully_connected: bool = False) -> tuple[Array, int]:
    """Return the ids and the count of the components of the bool `mask`, as `scipy.ndimage.label` does.

    ITK labels runs of voxels, so it is about twice as fast on a large mask. Components join at faces, and also at edges
    and corners if `is_fully_connected`.
    """
    labeller = sitk.ConnectedComponentImageFilter()
    labeller.SetFullyConnected(is_fully_connected)
    labeller.SetNumberOfThreads(1)  # Callers use both cores already.
    ids = labeller.Execute(sitk.GetImageFromArray(mask.view("uint8")))
    return sitk.GetArrayFromImage(ids).view("int32"), labeller.GetObjectCount()
