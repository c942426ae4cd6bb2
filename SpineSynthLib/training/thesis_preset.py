"""The `thesis` preset: a Bayesian CycleGAN on unlabelled MR and CT."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from SpineSynthLib.progress import ProgressCallback
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.thesis_generator import ThesisArchitecture, ThesisGenerator
from SpineSynthLib.training.config import ThesisConfig
from SpineSynthLib.training.cyclegan.objective import Discriminators, LossWeights, cache_spectral_norms
from SpineSynthLib.training.cyclegan.unpaired_dataset import UnpairedDataset, UnpairedScan
from SpineSynthLib.training.data.preprocessing import load_cached_image
from SpineSynthLib.training.data.sources import find_sources
from SpineSynthLib.training.distributed import ProcessGroup
from SpineSynthLib.training.optimiser import Adam, compute_learning_rate


class ThesisPreset:
    """Implements `trainer.Preset`."""

    def __init__(self, config: ThesisConfig, device: Device, process_group: ProcessGroup) -> None:
        self.config, self.device, self.process_group = config, device, process_group
        self.architecture = ThesisArchitecture(config.width, uncertainty=config.uncertainty)
        self.generators = nn.ModuleDict({domain: ThesisGenerator(self.architecture) for domain in ("ct", "mr")})
        for name, layer in list(self.generators.named_modules()):
            if isinstance(layer, nn.Conv3d) and not name.endswith("head"):
                spectral_norm(layer)
        self.optimiser = Adam(self.generators.to(device.name).named_parameters())
        self.discriminators = Discriminators(config.discriminator_width, device, process_group)
        self.state = {**self.generators.state_dict(), **self.optimiser.state, **self.discriminators.state}
        self.stages = [0]
        self.case_counts: dict[str, int] = {}

    def make_dataset(self, stage: int, progress: ProgressCallback) -> UnpairedDataset:
        sources = [source for source in find_sources(self.config) if source.image]
        images = self.process_group.run_cached_jobs(
            [partial(load_cached_image, self.config.output, source) for source in sources], progress
        )
        pairs = list(zip(images, sources, strict=True))
        mr = [UnpairedScan(image) for image, source in pairs if source.modality == "MR"]
        ct = [UnpairedScan(image) for image, source in pairs if source.modality != "MR"]
        self.case_counts = {"mr": len(mr), "ct": len(ct)}
        z, y, x = self.config.patch_size
        return UnpairedDataset(mr, ct, (z, y, x), self.config.patches, [self.config.seed, self.process_group.rank])

    def translate_image(self, domain: str, random: torch.Generator, image: Tensor) -> tuple[Tensor, Tensor]:
        with self.device.autocast():
            return self.generators[domain](image, random)

    def step(self, batch: tuple[Tensor, Tensor], step: int, random: torch.Generator) -> dict[str, Tensor]:
        config, learning_rate = self.config, compute_learning_rate(self.config, step)
        mr, ct = (images.to(self.device.name) for images in batch)
        loss_weights = LossWeights(config.gamma if config.gradient_consistency else 0.0, config.uncertainty)
        with cache_spectral_norms(self.generators):
            to_ct, to_mr = (partial(self.translate_image, domain, random) for domain in ("ct", "mr"))
            losses = self.discriminators.run_adversarial_step(to_ct, to_mr, mr, ct, loss_weights, learning_rate)
        self.optimiser.step(learning_rate, self.process_group)
        return losses

    def get_generator(self) -> ThesisGenerator:
        """Return a copy of the MR-to-CT generator with spectral norm applied to its weights."""
        exported, trained = ThesisGenerator(self.architecture), self.generators["ct"]
        trained.eval()  # in training mode, reading a weight updates the estimate of its norm
        for name, layer in exported.named_modules():
            if isinstance(layer, nn.Conv3d):
                source = trained.get_submodule(name)
                layer.load_state_dict({"weight": source.weight, "bias": source.bias})
        trained.train()
        return exported

    def make_example_images(self, batch: tuple[Tensor, Tensor]) -> list[Tensor]:
        mr = batch[0][:1]
        return [mr, self.get_generator().to(self.device.name)(mr.to(self.device.name), torch.Generator())[0].cpu()]
