import numpy as np
import pytest

from SpineSynthLib.synthesis.anatomy_classes import Anatomy
from SpineSynthLib.training.data.air_labels import label_air
from SpineSynthLib.training.data.skin_labels import measure_anterior_air_mm
from SpineSynthLib.training.data.tissues import CLASS_SET_BY_TISSUE, Tissue, encode_class_set

SHAPE = (21, 320, 11)
Y = np.arange(240)[:, None]
DIM_WALL = 0.05 * (Y >= 80)


def make_scan(anterior_signal):
    """Return MR and tissues of a spine at y = 240, with `anterior_signal` above the noise anterior to it."""
    mr, tissue = np.full(SHAPE, 0.03, np.float32), np.full(SHAPE, Tissue.SOFT, np.uint8)
    mr[:, :240] += anterior_signal
    mr[:, 240:280], tissue[:, 240:260] = 0.5, Tissue.BODY
    return mr, tissue


def test_anterior_air_ends_at_dim_abdominal_wall():
    mr, tissue = make_scan(DIM_WALL)
    depth_mm = measure_anterior_air_mm(mr, tissue == Tissue.BODY)
    assert depth_mm.shape == (21, 1, 11)
    np.testing.assert_allclose(depth_mm, 78, atol=2)


@pytest.mark.parametrize(
    "anterior_signal",
    [
        pytest.param(np.linspace(0, 0.6, 240)[:, None] ** 2, id="coil falloff"),
        pytest.param(0.3 * (Y >= 195), id="saturation band"),
        pytest.param(0.1 * (60 + 30 * (np.arange(21) // 8 % 2) <= Y).T[..., None], id="irregular edge"),
    ],
)
def test_anterior_air_is_none_for_edges_other_than_skin(anterior_signal):
    mr, tissue = make_scan(anterior_signal)
    assert measure_anterior_air_mm(mr, tissue == Tissue.BODY) is None


def test_label_air_marks_gas_anterior_to_dim_wall_and_soft_tissue_posterior_to_it():
    mr, tissue = make_scan(DIM_WALL)
    allowed = CLASS_SET_BY_TISSUE[tissue]
    label_air(mr, tissue, allowed, fat_is_dark=False)
    assert (allowed[:, :76] == encode_class_set(Anatomy.GAS)).all()
    assert (allowed[:, 86:240] == encode_class_set(Anatomy.SOFT)).all()
