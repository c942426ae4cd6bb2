"""Decoding of a column's levels as one sequence, with a hidden Markov model per anatomical variant.

The hidden state of an instance is its level. The observations are the level head, the dens, the distances between the
bodies and the sacrum. A level is certain if it beats the next best one by a margin in every Monte Carlo sample.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from SpineSynthLib.anatomy.levels import C1, C2, L1, L5, SACRUM, T1, T12, T13
from SpineSynthLib.anatomy.segmentation.level_evidence import ColumnEvidence
from SpineSynthLib.imaging.volume import Array

VARIANT_PRIORS = {(12, 5): 0.92, (12, 6): 0.03, (12, 4): 0.02, (13, 5): 0.015, (11, 5): 0.015}
"""By the numbers of thoracic and lumbar vertebrae."""
STEP_MODELS = {0: (0.01, 0.55, 0.25), 1: (0.965, 1.0, 0.07), 2: (0.02, 1.75, 0.2), 3: (0.005, 2.8, 0.2)}
"""By the number of levels between adjacent instances: the prior, the median step ratio and its Laplace log scale."""
UNRELIABLE_STEP_LIKELIHOODS = {0: 0.15, 1: 0.5, 2: 0.3, 3: 0.05}
DOUBTFUL_CONFIDENCE_RANGE = (0.5, 0.78)
"""Over this range, the likelihood of a step changes from the unreliable one to that of `STEP_MODELS`."""
MAX_CUT_OFF_STEP_RATIO, MAX_CUT_OFF_HEIGHT = 1.35, 0.45
"""An end vertebra has a low confidence if the field of view cuts it. Unless it is far off, that raises no doubt."""
FUSED_HEIGHT_RANGE = (0.9, 1.1)
STEP_RATIOS_BY_UPPER_LEVEL = {C2: 1.2, C1: 1.08}
SMALL_DISC_RANGE, SMALL_DISC_LIKELIHOOD_RATIO = (0.3, 0.4), 4
"""A small lowest disc may be that of S1 and S2, below a sixth free vertebra."""
THORACIC_NEIGHBOUR_WEIGHT = 0.6
"""The level head is often one level off along a whole run of thoracic vertebrae, so that counts little."""
HEAD_WEIGHT = 0.5
"""The exponent of the level head's probabilities. It is below 1 because the errors of adjacent vertebrae correlate."""
PROBABILITY_FLOOR = 0.02
MIN_MARGIN = 10
"""The odds by which a certain level beats the next best one."""
MIN_C2_PROBABILITY = 0.5
SACRUM_CLASS = L5
LABEL_COUNT = T13 + 1


class LevelDoubt(StrEnum):
    """Why levels are uncertain."""

    NO_REFERENCE = "neither the sacrum nor C2 is in view"
    TRANSITIONAL = "the lumbosacral junction looks transitional, with a disc below what may be the first sacral segment"
    VARIANT = "the ribs do not fit twelve thoracic and five lumbar vertebrae, as with four or six lumbar vertebrae"
    IRREGULAR = "a vertebra seems to be missing, split or fused with another"


@dataclass(frozen=True)
class LevelAssignment:
    """Per instance, a VerSe number and whether it is certain; and the reason if one is not.

    The most caudal label may be `SACRUM`. Adjacent instances with one label are parts of one vertebra.
    """

    labels: list[int]
    is_certain: list[bool]
    uncertainty_reason: LevelDoubt | None


def assign_levels(evidence: ColumnEvidence, confidences: Array | float = 1) -> LevelAssignment:
    """Return the most probable levels of the instances of `evidence`, in their caudal-to-cranial order.

    Next to an instance whose predicted Dice score in `confidences` is low, or that is tall enough for two bodies,
    a level is more likely to be skipped.
    """
    mean_probabilities = evidence.level_probabilities.mean(axis=0)
    doubts = np.interp(np.broadcast_to(confidences, len(mean_probabilities)), DOUBTFUL_CONFIDENCE_RANGE, (1, 0))
    doubts[[0, -1]] *= evidence.step_ratios[[0, -1]] > MAX_CUT_OFF_STEP_RATIO
    models = [_SequenceModel(*counts, evidence, np.maximum(doubts[1:], doubts[:-1])) for counts in VARIANT_PRIORS]
    sequences = [model.find_best_sequence(mean_probabilities) for model in models]
    variant_index = int(np.argmax([probability for probability, _ in sequences]))
    labels = sequences[variant_index][1]
    posteriors = np.array(
        [[model.compute_joint_probabilities(sample) for model in models] for sample in evidence.level_probabilities]
    )
    is_certain = _has_margin(posteriors.sum(axis=1), labels)

    has_c2 = any(
        label == C2 and probabilities[C2 - 1] > MIN_C2_PROBABILITY
        for label, probabilities in zip(labels, mean_probabilities, strict=True)
    )
    is_lumbar = np.isin(labels, range(L1, SACRUM + 1))
    if not has_c2 and not (evidence.junction.has_sacrum and is_lumbar[0]):
        return LevelAssignment(labels, [False] * len(labels), LevelDoubt.NO_REFERENCE)
    is_transitional = is_lumbar[0] and (labels[0] == SACRUM or evidence.junction.is_transitional)
    if is_transitional or variant_index:  # Such a spine can be numbered in more than one way, so the user decides.
        is_certain &= has_c2 & (np.array(labels) < T12)
        doubt = LevelDoubt.TRANSITIONAL if is_transitional else LevelDoubt.VARIANT
        return LevelAssignment(labels, is_certain.tolist(), doubt)
    reason = None
    if not is_certain.all():
        is_certain_without_variants = _has_margin(posteriors[:, 0], labels).all()
        is_variant = is_certain_without_variants or posteriors[:, 0].sum() < posteriors[:, 1:].sum()
        reason = LevelDoubt.VARIANT if is_variant else LevelDoubt.IRREGULAR
    return LevelAssignment(labels, is_certain.tolist(), reason)


def _has_margin(posteriors: Array, labels: list[int]) -> Array:
    """Return whether each of `labels` has `MIN_MARGIN` in all of the (samples, n, `LABEL_COUNT`) `posteriors`."""
    is_chosen = np.arange(LABEL_COUNT) == np.array(labels)[:, None]
    return (posteriors[:, is_chosen] > MIN_MARGIN * (posteriors * ~is_chosen).max(axis=-1)).all(axis=0)


class _SequenceModel:
    """One variant. Its states are the first sacral segment and then the vertebrae, from caudal to cranial."""

    def __init__(self, thoracic_count: int, lumbar_count: int, evidence: ColumnEvidence, doubts: Array) -> None:
        thoracic = [*range(T1, T12 + 1), T13][:thoracic_count]
        self.labels = np.array(
            [SACRUM, *range(L1 + lumbar_count - 1, L1 - 1, -1), *thoracic[::-1], *range(T1 - 1, 0, -1)]
        )
        # The level head knows only the usual anatomy. It may count from the sacrum, from the last rib or from above.
        states = np.arange(len(self.labels))
        from_sacrum, from_ribs = L5 + 1 - states, L1 + lumbar_count - states
        from_above = np.where(states > lumbar_count, np.minimum(len(states) - states, T12), from_ribs)
        self.head_classes = np.stack([np.where(states < lumbar_count, from_sacrum, from_ribs), from_ribs, from_above])
        self.head_classes[1, :3] = self.head_classes[2, :3] = from_sacrum[:3]
        self.head_classes[:, self.labels < T12 - 4] = self.labels[self.labels < T12 - 4]
        self.head_classes = self.head_classes.clip(1, L5) - 1
        self.head_classes[0, 0] = SACRUM_CLASS

        self.start = VARIANT_PRIORS[thoracic_count, lumbar_count] * self._compute_start_likelihoods(evidence)
        if lumbar_count == 6:
            self.start *= np.interp(evidence.junction.lowest_disc, SMALL_DISC_RANGE, (SMALL_DISC_LIKELIHOOD_RATIO, 1))
        self.shape_likelihoods = self._compute_dens_likelihoods(evidence.body_heights)
        fusions = np.interp(evidence.body_heights, FUSED_HEIGHT_RANGE, (0, 1))[:, None] * (self.labels != C2)
        fusions[-1] = 0  # No level above depends on it.
        state_doubts = np.maximum(np.maximum(fusions[:-1, :, None], fusions[1:, None]), doubts[:, None, None])
        step_ratios = evidence.step_ratios.astype(float)
        self.head_weights = np.full(len(evidence.body_heights), HEAD_WEIGHT)
        if evidence.body_heights[-1] < MAX_CUT_OFF_HEIGHT:  # A cut-off body shows neither its centre nor its ribs.
            self.head_weights[-1] /= 3
            step_ratios[-1] **= 0.3 if step_ratios[-1] < MAX_CUT_OFF_STEP_RATIO else 1
        self.transitions = list(map(self._compute_transitions, step_ratios, state_doubts))

    def _compute_start_likelihoods(self, evidence: ColumnEvidence) -> Array:
        """Return the likelihood of the junction, given each state of the most caudal instance."""
        likelihoods = np.full(len(self.labels), 0.002 if evidence.junction.has_sacrum else 1.0)
        likelihoods[0] = 0.3 if evidence.junction.is_transitional else 0.02
        likelihoods[1] = 1
        return likelihoods

    def _compute_dens_likelihoods(self, body_heights: Array) -> Array:
        """Return the (n, states) densities of `body_heights`: C1 has no body, and that of C2 includes the dens."""
        means = np.select([self.labels == C1, self.labels == C2], [0, 1.15], 0.77)
        scales = np.where(self.labels == C2, 0.17, 0.1)
        densities = np.exp(-np.abs(body_heights[:, None] - means) / scales) / (2 * scales)
        outlier_density = np.full(densities.shape, 0.1)
        # The field of view may cut an end body short, but cannot make it taller.
        outlier_density[[0, -1]] += 0.5 * (body_heights[[0, -1], None] < means)
        return densities + outlier_density

    def _compute_transitions(self, step_ratio: float, doubt: Array) -> Array:
        """Return the likelihood of `step_ratio` and the move, by the states of the lower and the upper instance."""
        usual_ratios = np.array([STEP_RATIOS_BY_UPPER_LEVEL.get(label, 1) for label in self.labels])
        transitions = np.zeros((len(self.labels),) * 2)
        for level_step, (prior, median, scale) in STEP_MODELS.items():
            errors = np.abs(np.log(max(step_ratio, 0.1) / usual_ratios / median))
            transitions += np.eye(len(self.labels), k=level_step) * prior * np.exp(-errors / scale) / (2 * scale)
        unreliable = sum(
            np.eye(len(self.labels), k=step) * value for step, value in UNRELIABLE_STEP_LIKELIHOODS.items()
        )
        return (1 - doubt) * transitions + doubt * unreliable

    def _compute_emissions(self, head_probabilities: Array) -> Array:
        best_probabilities = head_probabilities[:, self.head_classes].max(axis=1).astype(float)
        is_thoracic = (self.labels > T1 + 1) & (self.labels <= T12)
        neighbours = np.minimum(self.labels[is_thoracic] + np.array([[-1], [1]]), T12) - 1
        best_probabilities[:, is_thoracic] = np.maximum(
            best_probabilities[:, is_thoracic],
            THORACIC_NEIGHBOUR_WEIGHT * head_probabilities[:, neighbours].max(axis=1),
        )
        return (best_probabilities + PROBABILITY_FLOOR) ** self.head_weights[:, None] * self.shape_likelihoods

    def find_best_sequence(self, head_probabilities: Array) -> tuple[float, list[int]]:
        """Return the joint probability and the labels of the best sequence, by the Viterbi algorithm."""
        emissions = self._compute_emissions(head_probabilities)
        scores, predecessors = self.start * emissions[0], []
        for transitions, emission in zip(self.transitions, emissions[1:], strict=True):
            candidates = scores[:, None] * transitions
            predecessors.append(candidates.argmax(axis=0))
            scores = candidates.max(axis=0) * emission
        states = [scores.argmax()]
        for predecessor in reversed(predecessors):
            states.append(predecessor[states[-1]])
        return float(scores.max()), self.labels[states[::-1]].tolist()

    def compute_joint_probabilities(self, head_probabilities: Array) -> Array:
        """Return the (n, `LABEL_COUNT`) probabilities of the evidence and each label, by forward-backward."""
        emissions = self._compute_emissions(head_probabilities)
        forward, backward = np.ones((2, *emissions.shape))
        forward[0] = self.start * emissions[0]
        for index, transitions in enumerate(self.transitions):
            forward[index + 1] = forward[index] @ transitions * emissions[index + 1]
        for index, transitions in reversed(list(enumerate(self.transitions))):
            backward[index] = transitions @ (backward[index + 1] * emissions[index + 1])
        joint = np.zeros((len(emissions), LABEL_COUNT))
        joint[:, self.labels] = forward * backward
        return joint
