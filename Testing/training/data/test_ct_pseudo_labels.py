import numpy as np

from SpineSynthLib.anatomy.levels import SACRUM
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.case import FIRST_UNNAMED_LABEL
from SpineSynthLib.training.data.ct_pseudo_labels import make_pseudo_labelled_case
from SpineSynthLib.training.data.mr_pseudo_labels import Prediction
from SpineSynthLib.training.data.tissues import ANATOMY_BY_TISSUE, Tissue
from Testing.training.helpers import make_exact_instance_maps


def make_prediction(phantom, classes):
    return Prediction(classes, np.ones(classes.shape, np.float32), make_exact_instance_maps(phantom))


def test_pseudo_labelled_ct_has_real_hu_and_no_levels(phantom):
    ct = phantom.case.hu.astype(np.float32)
    case = make_pseudo_labelled_case(ct, make_prediction(phantom, ANATOMY_BY_TISSUE[phantom.case.tissue]))
    vertebrae = np.setdiff1d(case.vertebrae, (0, SACRUM))
    assert len(vertebrae) == len(np.setdiff1d(phantom.vertebrae.array, (0, SACRUM)))
    assert vertebrae.min() >= FIRST_UNNAMED_LABEL
    assert np.isfinite(case.centres[vertebrae[1:]]).all()
    assert abs(np.median(case.hu[case.tissue == Tissue.BODY]) - np.median(ct[phantom.bodies.array > 0])) < 20
    assert {Tissue.NUCLEUS, Tissue.FLUID, Tissue.SACRUM} <= set(np.unique(case.tissue))


def test_pseudo_labelled_ct_is_none_without_arches(phantom):
    classes = ANATOMY_BY_TISSUE[phantom.case.tissue]
    classes[classes == Anatomy.ARCH] = Anatomy.SOFT
    assert make_pseudo_labelled_case(phantom.case.hu.astype(np.float32), make_prediction(phantom, classes)) is None
