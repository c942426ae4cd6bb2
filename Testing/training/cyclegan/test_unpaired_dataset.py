import numpy as np

from SpineSynthLib.training.cyclegan.unpaired_dataset import BoneCentredCt


def make_column_ct(lung_start_z):
    """Return a CT with a column of bone, and lung on both sides of it from `lung_start_z` upwards."""
    ct = np.zeros((240, 96, 96), np.float32)
    ct[lung_start_z:] = -800
    ct[:, 36:60, 36:60] = 400
    return ct


def test_anchors_are_in_bone_away_from_lung():
    ct = make_column_ct(120)
    anchors = BoneCentredCt(ct).anchors
    assert (ct[*anchors.T] == 400).all()
    assert anchors[:, 0].min() == 0
    assert 80 < anchors[:, 0].max() < 110


def test_thoracic_ct_has_anchors():
    ct = make_column_ct(0)
    anchors = BoneCentredCt(ct).anchors
    assert len(anchors) > 100
    assert (ct[*anchors.T] == 400).all()


def test_ct_without_bone_has_no_anchors():
    assert BoneCentredCt(np.zeros((64, 64, 64), np.float32)).anchors is None
