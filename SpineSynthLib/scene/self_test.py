"""The test behind Slicer's "Reload and Test": a phantom through the worker and the shipped model."""

import numpy as np
import slicer

from SpineSynthLib.imaging.resampling import resample_labels
from SpineSynthLib.scene.logic import SpineSynthLogic
from SpineSynthLib.scene.mrml_utils import to_ras_matrix
from SpineSynthLib.scene.worker.label_merging import merge_layers
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom

PHANTOM_SPEC = PhantomSpec(cobb_deg=20, top=20, apex=22, half_span=2, scale=0.8, seed=100)
MIN_DICE = 0.7


def check_phantom() -> str:
    """Segment a phantom and return a message with the Dice score. Raise `AssertionError` below `MIN_DICE`.

    The scene is not cleared, and the phantom and its results remain in it.
    """
    phantom = make_phantom(PHANTOM_SPEC)
    mr = phantom.mr()
    node = slicer.util.addVolumeFromArray(mr.array, to_ras_matrix(mr.ijk_to_lps), "Phantom")
    results = SpineSynthLogic().synthesize(node, samples=4, model=None, method="anatomy", smoothing_mm=3)
    labels = merge_layers(results.get_snapshot())
    predicted = labels.array > 0
    reference = resample_labels(phantom.vertebrae, labels.grid).array > 0
    dice = 2 * np.count_nonzero(predicted & reference) / (np.count_nonzero(predicted) + np.count_nonzero(reference))
    if dice < MIN_DICE:
        raise AssertionError(f"The Dice score against the phantom's bones is {dice:.2f}; expected {MIN_DICE} or more.")
    return f"Passed: Dice {dice:.2f} against the phantom's bones."
