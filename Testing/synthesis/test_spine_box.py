from types import SimpleNamespace

import numpy as np
import pytest

from SpineSynthLib.synthesis.spine_box import extend_cut_faces


@pytest.mark.parametrize(("column_x", "expected_x"), [(15, slice(0, 120)), (45, slice(20, 120))])
def test_extend_cut_faces_moves_face_only_for_bone_near_column(column_x, expected_x):
    vertebra, column = np.zeros((2, 40, 40, 100), np.float32)
    column[5:35, 10:20, column_x : column_x + 20] = 1
    vertebra[15:25, 20:28, :column_x] = 1
    output = SimpleNamespace(anatomy=SimpleNamespace(vertebra=vertebra, column=column))
    box = np.s_[10:50, 10:50, 20:120]
    assert extend_cut_faces(box, output, (60, 60, 140)) == (*box[:2], expected_x)
