"""One training subject on the 1 mm working grid."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from SpineSynthLib.atomic_write import write_atomically
from SpineSynthLib.imaging.volume import Array
from SpineSynthLib.training.data.tissues import Tissue

INDICES_FILE = "places.npz"
FIRST_UNNAMED_LABEL = 100
ANCHOR_COUNT, MIN_ANCHOR_COUNT = 3000, 150


@dataclass(frozen=True, eq=False)
class Case:
    """Five zyx arrays of one shape. The field names are file names in the training cache.

    image: normalised MR, or the `compute_partial_volume_fraction` if the MR is to be simulated.
    tissue: the known or estimated `Tissue`.
    allowed: the `encode_class_set` of the classes that the labels permit. The loss uses this, not `tissue`.
    hu: the HU target, given `tissue`.
    vertebrae: the VerSe number; from FIRST_UNNAMED_LABEL if the level is unknown; 0 for no vertebra.
    """

    image: Array
    tissue: Array
    allowed: Array
    hu: Array
    vertebrae: Array

    @cached_property
    def anchors(self) -> dict[Tissue, Array]:
        """Per bone type, the (n, 3) indices of candidate patch centres, balanced across vertebrae of any size."""
        subsampled, anchors = self.tissue[::3, ::3, ::3], {}
        for bone_type in (Tissue.BODY, Tissue.ARCH, Tissue.SACRUM, Tissue.OTHER_BONE):
            if len(indices := 3 * np.argwhere(subsampled == bone_type)):
                labels = self.vertebrae[tuple(indices.T)]
                weights = 1 / np.bincount(labels).clip(MIN_ANCHOR_COUNT)[labels]
                anchors[bone_type] = np.random.default_rng(0).choice(indices, ANCHOR_COUNT, p=weights / weights.sum())
        return anchors

    @cached_property
    def centres(self) -> Array:
        """The (256, 3) zyx centroid of each label's body, or of all of C1; NaN if absent or truncated."""
        centres = np.full((256, 3), np.nan, np.float32)
        for label, box in enumerate(ndimage.find_objects(self.vertebrae), start=1):
            if box:
                mask = self.vertebrae[box] == label
                body = np.argwhere(mask if label == 1 else mask & (self.tissue[box] == Tissue.BODY))
                body += [axis.start for axis in box]
                if len(body) > 300 and 0 < body[:, 0].min() <= body[:, 0].max() < len(self.tissue) - 1:
                    centres[label] = body.mean(axis=0)
        return centres

    def save(self, directory: Path) -> None:
        """Write the case to the new `directory` atomically."""
        directory.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            for field in fields(self):
                np.save(temporary_directory / f"{field.name}.npy", np.ascontiguousarray(getattr(self, field.name)))
            indices = {bone_type.name: anchors for bone_type, anchors in self.anchors.items()}
            np.savez(temporary_directory / INDICES_FILE, centres=self.centres, **indices)  # type: ignore[arg-type]

    @classmethod
    def load(cls, directory: Path) -> "Case":
        """Return the case in `directory`, memory-mapped so that data may exceed memory and processes share it."""
        case = cls(*(np.asarray(np.load(directory / f"{field.name}.npy", mmap_mode="c")) for field in fields(cls)))
        with np.load(directory / INDICES_FILE) as stored:
            anchors = {bone_type: stored[bone_type.name] for bone_type in Tissue if bone_type.name in stored}
            vars(case).update(centres=stored["centres"], anchors=anchors)
        return case
