"""What a run knows about a label map beyond its voxels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from SpineSynthLib.imaging.volume import Box, Grid, Volume

LOW_CONFIDENCE = 0.8
"""A vertebra with a lower predicted Dice score is named in a warning, for review."""


@dataclass(frozen=True)
class SegmentationMetadata:
    """The network's outputs that accompany a label map. The volumes are on the label map's grid.

    Attributes:
        scanned: The mask of the field of view. None means the whole grid.
        confidence: The confidence of each label, from 0 to 1.
        uncertain_levels: The labels whose level could not be counted reliably.
        votes: A uint32 volume in which bit `i` is set where Monte Carlo sample `i` predicts vertebra.
        sample_count: The number of bits of `votes` that are in use.
        soft_tissue: A uint8 map of `DISC_LABEL` and `CANAL_LABEL`. It may overlap edited labels, which take precedence.
        scan_grid: The grid of the MR as acquired, which gives the slice thickness and direction.
        bone_probability: The network's probability of vertebra or sacrum, which locates the outline on `scan_grid`.
    """

    scanned: Volume | None = None
    confidence: Mapping[int, float] = field(default_factory=dict)
    uncertain_levels: frozenset[int] = frozenset()
    votes: Volume | None = None
    sample_count: int = 0
    soft_tissue: Volume | None = None
    scan_grid: Grid | None = None
    bone_probability: Volume | None = None

    def crop(self, box: Box) -> "SegmentationMetadata":
        """Return the metadata of `box` of the label map."""
        return replace(
            self,
            scanned=self.scanned and self.scanned.crop(box),
            votes=self.votes and self.votes.crop(box),
            soft_tissue=self.soft_tissue and self.soft_tissue.crop(box),
            bone_probability=self.bone_probability and self.bone_probability.crop(box),
        )

    def has_same_scan(self, other: "SegmentationMetadata") -> bool:
        """Return whether `other` has the same samples and the same acquisition grid."""
        own_matrix, other_matrix = (np.asarray(grid and grid.ijk_to_lps) for grid in (self.scan_grid, other.scan_grid))
        if self.sample_count != other.sample_count or not np.array_equal(own_matrix, other_matrix):
            return False
        if self.votes is other.votes:
            return True
        return bool(self.votes and other.votes and np.array_equal(self.votes.array, other.votes.array))
