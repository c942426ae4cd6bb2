"""The size of a patient's spine, relative to an adult's."""

import numpy as np

from SpineSynthLib.anatomy.segmentation.centre_clustering import find_body_centres
from SpineSynthLib.anatomy.segmentation.level_evidence import CLASS_PITCH_MM
from SpineSynthLib.synthesis.outputs import AnatomyMaps

MIN_BODY_CELLS = 100
STEP_PERCENTILE = 40
"""Below the median, because the bodies of a small spine are more often fused than split."""


def estimate_relative_size(anatomy: AnatomyMaps) -> float:
    """Return the distance between adjacent bodies over the typical adult one, or 1 without two bodies."""
    cells = np.argwhere((anatomy.vertebra[::2, ::2, ::2] > 0.5) & (anatomy.column[::2, ::2, ::2] > 0.5))
    if len(cells) < MIN_BODY_CELLS:
        return 1
    maps = anatomy.instance_maps
    votes = 2 * cells + 0.5 + maps.offsets[tuple(cells.T)]
    centres = find_body_centres(votes, np.ones(anatomy.vertebra.shape, bool), voxels_per_vote=8)
    if len(centres) < 2:
        return 1
    middles = ((centres[1:] + centres[:-1]) // 16).astype(int).clip(0, np.subtract(maps.levels.shape[1:4], 1))
    typical_mm = maps.levels[:, *middles.T].mean(axis=0) @ CLASS_PITCH_MM
    return float(np.percentile(np.linalg.norm(np.diff(centres, axis=0), axis=1) / typical_mm, STEP_PERCENTILE))
