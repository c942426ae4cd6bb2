"""The generator's outputs for one scan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from SpineSynthLib.imaging.volume import Array, Box, Volume

MAX_VOTING_SAMPLES = 24  # the significand width of float32, in which the vote bits are summed


@dataclass(frozen=True)
class InstanceMaps:
    """The generator's predictions of the vertebra that each voxel belongs to.

    Attributes:
        offsets: (z, y, x, 3) zyx offsets in voxels to the centre of the vertebral body, at a stride of 2 voxels.
        levels: (samples, z, y, x, 25) probabilities of the levels, at a stride of 8 voxels.
    """

    offsets: Array
    levels: Array


@dataclass(frozen=True)
class AnatomyMaps:
    """Mean class probabilities; `column` is that of body, disc, canal or sacrum.

    Bit s of `votes` is set where sample s predicts vertebra, for the first MAX_VOTING_SAMPLES samples.
    """

    vertebra: Array
    sacrum: Array
    column: Array
    disc: Array
    canal: Array
    votes: Array
    instance_maps: InstanceMaps

    @cached_property
    def bone(self) -> Array:
        """The probability of vertebra or sacrum."""
        return self.vertebra + self.sacrum


@dataclass(frozen=True)
class SynthesisOutput:
    """The result of one pass of the generator, on the grid of its input. The volumes are in HU.

    ct: mean of the samples.
    epistemic: standard deviation of the samples.
    aleatoric: square root of the mean predicted variance.
    anatomy: None for the thesis's generator, which has no anatomy heads.
    coverage: weights that are 1 near the spine and 0 where nothing was computed; None if every voxel was computed.
    """

    ct: Volume
    epistemic: Volume
    aleatoric: Volume
    anatomy: AnatomyMaps | None = None
    coverage: Array | None = None


@dataclass(frozen=True)
class SpineDetail:
    """The CT and anatomy that the spine is segmented from. They cover `box` of the working grid, at 1 mm or finer."""

    box: Box
    ct: Volume
    anatomy: AnatomyMaps


@dataclass(frozen=True)
class ScanSynthesis:
    """The volumes of `SynthesisOutput` from all passes, on the working grid. The thesis's generator has no `detail`."""

    ct: Volume
    epistemic: Volume
    aleatoric: Volume
    detail: SpineDetail | None = None


@dataclass(frozen=True)
class Preview:
    """The result of the coarse pass: the CT in HU, and the probability of vertebra or sacrum."""

    ct: Volume
    bone: Volume


type PreviewCallback = Callable[[Preview], None]
