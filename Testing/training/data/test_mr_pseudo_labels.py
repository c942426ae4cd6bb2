import numpy as np
import pytest
import torch

from SpineSynthLib.anatomy.levels import T1
from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.network import CELL_VOXELS, Architecture, Generator
from SpineSynthLib.training.data.mr_pseudo_labels import predict_anatomy
from SpineSynthLib.training.data.tissues import encode_class_set


@pytest.mark.parametrize(("level", "expected_class"), [(T1 - 1, Anatomy.ARCH), (T1, Anatomy.SOFT)])
def test_faint_arch_is_pseudo_labelled_only_in_neck(level, expected_class):
    generator = Generator(Architecture((4, 4, 4, 4), 4, depths=(1, 1, 1, 1))).initialise_weights()
    with torch.no_grad():
        generator.head.bias.view(-1, CELL_VOXELS)[Anatomy.SOFT] = np.log(2)
        generator.level_head.bias[level - 1] = 10
    image = np.ones((20, 18, 9), np.float32)
    allowed = np.full(image.shape, encode_class_set(Anatomy.SOFT, Anatomy.ARCH))
    prediction = predict_anatomy(generator, image, allowed, Device("cpu"))
    assert (prediction.classes == expected_class).all()
    np.testing.assert_allclose(prediction.probability, 2 / 3, rtol=1e-5)
