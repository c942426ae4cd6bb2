"""Optimisers whose whole state is in named tensors, for safetensors checkpoints, and the learning rate schedule."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.training.config import RunConfig
from SpineSynthLib.training.distributed import ProcessGroup

MOMENTUM = 0.92
SQUARE_MOMENTUM = 0.99
ADAM_LEARNING_RATE_FRACTION = 0.2
WEIGHT_DECAY = 0.03
ADAM_LAYERS = ("head.", "offset_head.", "level_head.", "down2.down.")
NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.775, 2.0315)] * 4 + [(1.875, -1.25, 0.375)] * 3
"""Coefficients of s -> a s + b s^3 + c s^5 on singular values. The first four raise small values; the rest converge."""


def compute_learning_rate(config: RunConfig, step: int, warm_up_steps: int = 1) -> float:
    """Return the learning rate at `step`: warm-up, constant, then linear decay over the last `decay_share` of steps."""
    decay = (config.steps - step) / (config.decay_share * config.steps)
    return config.learning_rate * min((step + 1) / warm_up_steps, 1, decay)


class Adam:
    """`torch.optim.Adam` with preallocated, named state. The default `betas` are the CycleGAN's."""

    def __init__(
        self, named_parameters: Iterable[tuple[str, Tensor]], betas: tuple[float, float] = (0.5, 0.999)
    ) -> None:
        self.parameters = dict(named_parameters)
        self.adam = torch.optim.Adam(self.parameters.values(), betas=betas, eps=1e-10)
        self.state: dict[str, Tensor] = {}
        for name, value in self.parameters.items():
            parameter_state = {
                "step": torch.tensor(0.0),
                "exp_avg": torch.zeros_like(value),
                "exp_avg_sq": torch.zeros_like(value),
            }
            self.adam.state[value] = parameter_state
            self.state |= {f"{kind}.{name}": tensor for kind, tensor in parameter_state.items()}

    def step(self, learning_rate: float, process_group: ProcessGroup) -> None:
        """Average the gradients over `process_group`, apply them and clear them."""
        process_group.average_gradients(self.parameters.values())
        self.adam.param_groups[0]["lr"] = learning_rate
        self.adam.step()
        self.adam.zero_grad()


def orthogonalise_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return each matrix with its singular values mapped to about 1; those far below the largest stay small.

    The Newton-Schulz iteration runs on the zero-padded Gram matrices, as one batch.
    """
    size = max(map(len, matrices))
    gram = matrices[0].new_zeros(len(matrices), size, size)
    for index, matrix in enumerate(matrices):
        gram[index, : len(matrix), : len(matrix)] = matrix @ matrix.T
    scale, identity = gram.norm(dim=(1, 2), keepdim=True) + 1e-20, torch.eye(size, device=gram.device)
    gram, inverse_root = gram / scale, identity * scale.rsqrt()
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS:
        factor = gram.baddbmm(gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        gram, inverse_root = factor @ gram @ factor, factor @ inverse_root
    return [inverse_root[index, : len(matrix), : len(matrix)] @ matrix for index, matrix in enumerate(matrices)]


class Muon:
    """Updates each hidden weight along its orthogonalised Nesterov momentum; Adam updates all other parameters.

    `torch.optim.Muon` accepts only 2D parameters, not convolution kernels, and torch 2.2 does not have it. This version
    also orthogonalises all layers in one batch.
    """

    def __init__(self, generator: Generator) -> None:
        named_parameters = dict(generator.named_parameters())
        self.hidden_weights = {
            name: value
            for name, value in named_parameters.items()
            if value.ndim > 1 and not name.startswith(ADAM_LAYERS)
        }
        self.adam = Adam(
            (pair for pair in named_parameters.items() if pair[0] not in self.hidden_weights),
            (MOMENTUM, SQUARE_MOMENTUM),
        )
        self.state = {f"momentum.{name}": torch.zeros_like(value) for name, value in self.hidden_weights.items()}
        self.state |= self.adam.state

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Apply the gradients and clear them."""
        self.adam.step(learning_rate * ADAM_LEARNING_RATE_FRACTION, ProcessGroup())
        updates = []
        for name, value in self.hidden_weights.items():
            gradient, value.grad = value.grad, None
            assert gradient is not None
            momentum = self.state[f"momentum.{name}"].lerp_(gradient, 1 - MOMENTUM)
            updates.append(gradient.lerp_(momentum, MOMENTUM).movedim(1, -1).flatten(1))  # no copy, in channels-last
        for value, direction in zip(self.hidden_weights.values(), orthogonalise_matrices(updates), strict=True):
            weights = value.movedim(1, -1)
            weights.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(direction.view(weights.shape), alpha=learning_rate)
