"""The objective of the thesis's chapter 3. Images are (batch, 1, z, y, x), from -1 to 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import spectral_norm

from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.training.distributed import ProcessGroup
from SpineSynthLib.training.optimiser import Adam

CYCLE_WEIGHT = 10.0
Translator = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps an image to its translation and the translation's log sigma."""


def compute_least_squares_loss(scores: Tensor, target: float) -> Tensor:
    return (scores.float() - target).square().mean()


def compute_aleatoric_cycle_loss(recovered: Tensor, log_sigma: Tensor, original: Tensor) -> Tensor:
    """Return equation 3.10 for one cycle: |error| / sigma + log(sigma) / 2. With `log_sigma` 0 it is the L1 loss."""
    return ((recovered - original).abs() * (-log_sigma).exp() + log_sigma / 2).mean()


def compute_gradient_correlation(source: Tensor, translation: Tensor, signed: bool = True) -> Tensor:
    """Return equation 3.5: the mean gradient correlation over the axes, of absolute values unless `signed`."""
    correlations = []
    for axis in (2, 3, 4):
        gradients = [image.diff(dim=axis).flatten(1) for image in (source, translation)]
        first, second = (gradient - gradient.mean(dim=1, keepdim=True) for gradient in gradients)
        correlations.append(torch.cosine_similarity(first, second, eps=1e-6))
    return (torch.stack(correlations) if signed else torch.stack(correlations).abs()).mean()


def make_patch_discriminator(width: int) -> nn.Sequential:
    """Return a PatchGAN of five 4x4x4 convolutions, with a receptive field of 46 voxels per side."""
    layers: list[nn.Module] = []
    widths = [1, width, 2 * width, 4 * width, 8 * width, 1]
    for (in_channels, out_channels), stride in zip(pairwise(widths), (2, 2, 1, 1, 1), strict=True):
        layers += [spectral_norm(nn.Conv3d(in_channels, out_channels, 4, stride, 1)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


@contextmanager
def cache_spectral_norms(*networks: nn.Module) -> Iterator[None]:
    """Compute the spectral norms of `networks` on entry, once for all passes and outside autocast."""
    with parametrize.cached():
        for layer in (layer for network in networks for layer in network.modules()):
            if parametrize.is_parametrized(layer):
                _ = layer.weight
        yield


@dataclass(frozen=True)
class LossWeights:
    """The weights of the generators' losses. `gamma` is 0 without gradient consistency.

    Without `signed_gradients`, opposite gradients count as consistent, since fat is bright on most MR and dark on CT.
    """

    gamma: float
    uncertainty: bool = True
    scale: float = 1.0
    signed_gradients: bool = True

    def compute_total(self, losses: dict[str, Tensor]) -> Tensor:
        return self.scale * (losses["adversarial"] + CYCLE_WEIGHT * losses["cycle"] + self.gamma * losses["gradient"])


class Discriminators:
    """The MR and CT discriminators, their optimiser, and the losses that depend on them."""

    def __init__(self, width: int, device: Device, process_group: ProcessGroup) -> None:
        self.device, self.process_group = device, process_group
        self.networks = nn.ModuleDict({domain: make_patch_discriminator(width) for domain in ("mr", "ct")})
        self.networks.to(device.name)
        self.optimiser = Adam(self.networks.named_parameters())
        self.state = {
            f"critics.{name}": value for name, value in (self.networks.state_dict() | self.optimiser.state).items()
        }

    def compute_loss(self, domain: str, image: Tensor, target: float) -> Tensor:
        with self.device.autocast():
            return compute_least_squares_loss(
                self.networks[domain](image.contiguous(memory_format=torch.channels_last_3d)), target
            )

    def compute_generator_losses(
        self, to_ct: Translator, to_mr: Translator, mr: Tensor, ct: Tensor, weights: LossWeights
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the unweighted losses of equation 3.1, the synthetic MR and the synthetic CT."""
        synthetic_ct, synthetic_mr = to_ct(mr)[0], to_mr(ct)[0]
        cycle_losses = []
        for translate_back, synthetic, original in ((to_mr, synthetic_ct, mr), (to_ct, synthetic_mr, ct)):
            recovered, log_sigma = translate_back(synthetic)
            if not weights.uncertainty:
                # Multiplying keeps the sigma outputs in the graph, so that their gradients are 0 rather than None.
                log_sigma = 0 * log_sigma
            cycle_losses.append(compute_aleatoric_cycle_loss(recovered, log_sigma, original))
        self.networks.requires_grad_(False)
        with cache_spectral_norms(self.networks):
            adversarial = self.compute_loss("ct", synthetic_ct, 1) + self.compute_loss("mr", synthetic_mr, 1)
        self.networks.requires_grad_(True)
        mr_correlation = compute_gradient_correlation(mr, synthetic_ct, weights.signed_gradients)
        ct_correlation = compute_gradient_correlation(ct, synthetic_mr, weights.signed_gradients)
        gradient = 1 - (mr_correlation + ct_correlation) / 2
        return (
            {"adversarial": adversarial, "cycle": cycle_losses[0] + cycle_losses[1], "gradient": gradient},
            synthetic_mr,
            synthetic_ct,
        )

    def update_weights(
        self, mr: Tensor, ct: Tensor, synthetic_mr: Tensor, synthetic_ct: Tensor, learning_rate: float
    ) -> Tensor:
        """Run one step with target 1 for real images and 0 for synthetic images, and return the loss."""
        with cache_spectral_norms(self.networks):
            pairs = (("mr", mr, synthetic_mr), ("ct", ct, synthetic_ct))
            loss = torch.stack(
                [
                    self.compute_loss(domain, real, 1) + self.compute_loss(domain, synthetic.detach(), 0)
                    for domain, real, synthetic in pairs
                ]
            ).sum()
        loss.backward()
        self.optimiser.step(learning_rate, self.process_group)
        return loss.detach()

    def run_adversarial_step(
        self, to_ct: Translator, to_mr: Translator, mr: Tensor, ct: Tensor, weights: LossWeights, learning_rate: float
    ) -> dict[str, Tensor]:
        """Accumulate the generators' gradients, update the discriminators, and return all losses."""
        losses, synthetic_mr, synthetic_ct = self.compute_generator_losses(to_ct, to_mr, mr, ct, weights)
        weights.compute_total(losses).backward()
        return {**losses, "discriminator": self.update_weights(mr, ct, synthetic_mr, synthetic_ct, learning_rate)}
