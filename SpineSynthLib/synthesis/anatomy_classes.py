"""The classes of the generator's anatomy and level heads."""

from enum import IntEnum


class Anatomy(IntEnum):
    """Anatomy classes in the order of the network's outputs: gas, soft tissues, bones."""

    GAS = 0
    SOFT = 1
    DISC = 2
    CANAL = 3
    BODY = 4
    ARCH = 5
    SACRUM = 6
    OTHER_BONE = 7


COLUMN_CLASSES = [Anatomy.BODY, Anatomy.DISC, Anatomy.CANAL, Anatomy.SACRUM]
"""The classes of the spinal column, which form one connected component."""

LEVEL_CLASS_COUNT = 25
"""Classes of the level head: the VerSe number minus 1 for C1 to L5, and 24 for the sacrum."""

MATERIAL_BY_CLASS = (0, 1, 1, 1, 2, 2, 2, 2)
"""For each class: gas (0), soft tissue (1) or bone (2). The HU head has one output per material."""
MIN_COLUMN_MM3 = 5000
"""A smaller predicted column is not a spine."""
