import numpy as np
import pytest

from SpineSynthLib.imaging.volume import Volume
from SpineSynthLib.synthesis.gas_constraint import MIN_FAT_HU, remove_bright_gas_in_place


@pytest.mark.parametrize("noise_floor", [0, 0.2])
def test_bright_gas_becomes_tissue_and_dark_gas_and_tissue_are_unchanged(noise_floor):
    mr = np.array([0, 0, 0.05, 0.4, 0.4, 0], np.float32) + noise_floor
    ct = np.array([-1000, -1000, -800, -800, 40, 40], np.float32)
    remove_bright_gas_in_place(*(Volume(array[None, None], np.eye(4)) for array in (ct, mr, np.ones(6, bool))))
    assert ct == pytest.approx([-1000, -1000, -800, MIN_FAT_HU, 40, 40])
