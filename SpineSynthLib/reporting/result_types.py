"""The in-memory results that `spine_writer` writes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from SpineSynthLib.anatomy.segmentation.metadata import SegmentationMetadata
from SpineSynthLib.imaging.lazy_volume import SparseVolume
from SpineSynthLib.imaging.resampling import resample_volume
from SpineSynthLib.imaging.volume import Volume, compute_bounding_box, merge_boxes
from SpineSynthLib.reporting.report_schema import Measurements
from SpineSynthLib.reporting.review_map import compute_review_values

if TYPE_CHECKING:
    from vtkmodules.vtkCommonDataModel import vtkPolyData

    from SpineSynthLib.anatomy.morphometry.spine_model import SpineModel


@dataclass(frozen=True)
class MeasuredSpine:
    """A measured label map.

    Attributes:
        labels: The vertebrae, as VerSe numbers on the 1 mm working grid.
        bodies: The vertebral bodies, with the numbers and the grid of `labels`.
        surfaces: The closed surface of each label, in LPS.
        cuts: For each label, the surface in LPS that separates the body from the posterior elements.
        report: The measurements and their warnings.
        spine_model: The masks and the fitted geometry of the vertebrae.
        metadata: The metadata that the labels were measured with. Its volumes are on the grid of the input.
        input_labels: The input on its own grid, after the removal of small connected components. None if that grid
            is the working grid.
        end_vertebrae: The (upper, lower) labels of the curves that the user chose; empty for automatic curves.
        discs: Each disc with the number of the vertebra above it, on the grid of `labels`.
        canal: The mask of the spinal canal, on the grid of `labels`.
    """

    labels: Volume
    bodies: Volume
    surfaces: dict[int, "vtkPolyData"]
    cuts: dict[int, "vtkPolyData"]
    report: Measurements
    spine_model: "SpineModel"
    metadata: SegmentationMetadata
    input_labels: Volume | None = None
    end_vertebrae: tuple[tuple[int, int], ...] = ()
    discs: Volume | None = None
    canal: Volume | None = None


@dataclass(frozen=True)
class SynthesisVolumes:
    """The volumes of a run, on the working grid. The float volumes are extrapolated outside the field of view.

    Attributes:
        mr: The normalised input.
        ct: The synthetic CT, in HU.
        epistemic: The model uncertainty, as a standard deviation in HU.
        aleatoric: The data uncertainty, as a standard deviation in HU.
        bone: The probability of vertebra or sacrum.
        scanned: The bool mask of the field of view, without constant padding.
    """

    mr: Volume
    ct: Volume
    epistemic: Volume
    aleatoric: Volume
    bone: Volume
    scanned: Volume

    def compute_review_volume(self, labels: Volume) -> Volume:
        """Return the probability that each voxel of `labels`, on the grid of `bone`, is wrongly bone or background."""
        support_box = merge_boxes(self.bone.support_box, labels.find_nonzero_box())
        epistemic = resample_volume(self.epistemic, self.bone.grid)  # A hardened transform rotates its grid.
        review = np.zeros(self.bone.grid.crop(support_box).shape_zyx, self.bone.dtype)
        volumes = [volume.crop(support_box) for volume in (labels, self.bone, epistemic)]
        for slab in volumes[0].grid.split_into_slabs():
            arrays = [volume.array[slab] for volume in volumes]
            if (is_nonzero := (arrays[0] > 0) | (arrays[1] > 0)).any():
                box = compute_bounding_box(is_nonzero)
                review[slab][box] = compute_review_values(*(array[box] for array in arrays))
        return SparseVolume(review, support_box, self.bone.grid)
