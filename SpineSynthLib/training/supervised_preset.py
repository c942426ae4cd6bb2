"""The `spinesynth` preset: supervised training on partial labels and simulated pairs, then also the CycleGAN."""

import copy
import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from SpineSynthLib.errors import InputError
from SpineSynthLib.progress import ProgressCallback
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.model_file import load_model
from SpineSynthLib.synthesis.network import Generator
from SpineSynthLib.training.augmentation.batch_parameters import BatchParameterDataset, BatchParameters, scale_shape
from SpineSynthLib.training.augmentation.patch_builder import Batch, PatchBuilder
from SpineSynthLib.training.case_pools import CasePools
from SpineSynthLib.training.config import SupervisedConfig
from SpineSynthLib.training.cyclegan.generators import MrGenerator, apply_soft_tissue_window, translate_to_ct
from SpineSynthLib.training.cyclegan.objective import Discriminators, LossWeights
from SpineSynthLib.training.cyclegan.unpaired_dataset import BoneCentredCt, UnpairedDataset, UnpairedScan
from SpineSynthLib.training.data.preprocessing import Pool, load_cached_image
from SpineSynthLib.training.data.sources import find_sources
from SpineSynthLib.training.distributed import ProcessGroup
from SpineSynthLib.training.losses import LOSS_WEIGHTS, compute_instance_losses, compute_voxel_losses
from SpineSynthLib.training.optimiser import Adam, Muon, compute_learning_rate

WARM_UP_STEPS = 100
MAX_GRADIENT_NORM = 2.0
CYCLE_SHAPE = (48, 64, 32)
CYCLE_LEARNING_RATE = 0.001
CYCLE_RAMP_FRACTION = 0.4
DISCRIMINATOR_WIDTH = 16
CASE_GPU_MEMORY_FRACTION = 0.3
EMA_STEPS = 200
"""Pseudo-labelling uses an exponential moving average (EMA) of the weights with this time constant."""
StepInput = tuple[list[BatchParameters], tuple[Tensor, Tensor] | None]


class _StepDataset(torch.utils.data.Dataset[StepInput]):
    """Per step: the parameters of the labelled batches, and unpaired MR and CT during the CycleGAN stage."""

    def __init__(self, batch_parameters: BatchParameterDataset, unpaired: UnpairedDataset | None) -> None:
        self.batch_parameters, self.unpaired = batch_parameters, unpaired

    def __getitem__(self, step: int) -> StepInput:
        return self.batch_parameters[step], None if self.unpaired is None else self.unpaired[step]


class SupervisedPreset:
    """Implements `trainer.Preset`. The key prefixes of `state` are stored in checkpoints."""

    def __init__(self, config: SupervisedConfig, device: Device, process_group: ProcessGroup) -> None:
        self.config, self.device, self.process_group = config, device, process_group
        initial_model = load_model(config.start_from) if config.start_from else None
        initial_generator = copy.deepcopy(initial_model.generator) if initial_model else None
        if initial_generator is not None and not isinstance(initial_generator, Generator):
            raise InputError("'start_from' is a model of the thesis preset, which has no anatomy heads to fine-tune.")
        self.network = initial_generator or Generator(config.architecture).initialise_weights()
        self.network.move_to_device(device.name)
        self.ema_model = copy.deepcopy(self.network)
        self.optimiser = Muon(self.network)
        self.to_mr = MrGenerator(device)
        self.to_mr_optimiser = Adam(self.to_mr.named_parameters())
        self.discriminators = Discriminators(DISCRIMINATOR_WIDTH, device, process_group)
        self.state = {**self.network.state_dict(), **self.optimiser.state, **self.discriminators.state}
        to_mr_state = self.to_mr.state_dict() | self.to_mr_optimiser.state
        self.state |= {f"to_mr.{name}": value for name, value in to_mr_state.items()}
        self.state |= self.ema_model.state_dict(prefix="teacher.")
        self.cycle_start_step = max(config.steps - config.cycle_steps, 0)
        self.stages = [0, *config.relabel_at, self.cycle_start_step]
        self.case_counts: dict[str, int] = {}
        sources = find_sources(config)
        is_pretrained_on_ct = initial_model is not None and Pool.CT_IMAGE in initial_model.training.get("cases", {})
        self.case_pools = CasePools(config, sources, self.ema_model, device, is_pretrained_on_ct=is_pretrained_on_ct)
        self.ct_sources = [source for source in sources if source.image and source.modality != "MR"]
        if config.cycle_steps and not (
            self.ct_sources and any(source.image and source.modality == "MR" for source in sources)
        ):
            raise InputError("The CycleGAN stage needs both MR and CT: add the missing kind, or set cycle_steps = 0.")

    def get_generator(self) -> Generator:
        return self.network

    def make_dataset(self, stage: int, progress: ProgressCallback) -> _StepDataset:
        config = self.config
        pools = self.case_pools.get_cases(stage, self.process_group, progress)
        self.case_counts = {pool.value: len(cases) for pool, cases in pools.items()}
        self.patch_builder = PatchBuilder(pools, *self._get_case_cache())
        batch_parameters = BatchParameterDataset(
            pools, config.patches, config.patch_scale, config.seed, self.process_group
        )
        if stage < self.cycle_start_step:
            return _StepDataset(batch_parameters, None)
        jobs = [partial(load_cached_image, config.output, source) for source in self.ct_sources]
        ct_images = self.process_group.run_cached_jobs(jobs, progress, config.workers)
        shape = scale_shape(CYCLE_SHAPE, (config.patch_scale,) * 3)
        mr_cases = [case for pool, cases in pools.items() if pool.is_real_mr for case in cases]
        wide_cases = [case for case in mr_cases if case.image.shape[2] >= shape[2]] or mr_cases
        mr = [
            UnpairedScan(case.image, np.concatenate([*case.anchors.values()]) if case.anchors else None)
            for case in wide_cases
        ]
        self.case_counts["unpaired_ct"] = len(ct_images)
        patch_count, seed = max(config.patches // 4, 1), [config.seed, self.process_group.rank]
        return _StepDataset(
            batch_parameters, UnpairedDataset(mr, [*map(BoneCentredCt, ct_images)], shape, patch_count, seed)
        )

    def _get_case_cache(self) -> tuple[str, float]:
        """Return the device that builds patches and its case cache size in bytes. MPS cannot warp volumes."""
        if self.device.name == "cuda":
            return "cuda", CASE_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]
        return "cpu", math.inf

    def step(self, step_input: StepInput, step: int, random: torch.Generator) -> dict[str, Tensor]:
        batch_parameters, unpaired = step_input
        batch_losses = [
            self._backpropagate_label_losses(self.patch_builder.build_batch(parameters), random)
            for parameters in batch_parameters
        ]
        losses = {name: torch.stack([terms[name] for terms in batch_losses]).mean() for name in batch_losses[0]}
        learning_rate = compute_learning_rate(self.config, step, WARM_UP_STEPS)
        if unpaired:
            # The CT-to-MR generator and the discriminators start untrained, so their loss weight ramps up.
            ramp = min((step + 1 - self.cycle_start_step) / (CYCLE_RAMP_FRACTION * self.config.cycle_steps), 1)
            terms = LossWeights(self.config.gamma, scale=self.config.cycle_weight * ramp, signed_gradients=False)
            mr, ct = (images.to(self.device.name) for images in unpaired)
            ct = apply_soft_tissue_window(ct)
            to_ct = partial(translate_to_ct, self.network, self.device, random)
            cycle_learning_rate = CYCLE_LEARNING_RATE * min(2 * (self.config.steps - step) / self.config.cycle_steps, 1)
            losses |= self.discriminators.run_adversarial_step(
                to_ct, partial(self.to_mr, random), mr, ct, terms, cycle_learning_rate
            )
            self.to_mr_optimiser.step(cycle_learning_rate, self.process_group)
        self.process_group.average_gradients(self.network.parameters())
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.optimiser.step(learning_rate)
        with torch.no_grad():
            ema_weights, weights = (list[Tensor](network.parameters()) for network in (self.ema_model, self.network))
            torch._foreach_lerp_(ema_weights, weights, 1 / min(step + 1, EMA_STEPS))
        return losses

    def _backpropagate_label_losses(self, source_batch: Batch, random: torch.Generator) -> dict[str, Tensor]:
        """Accumulate the gradients of the supervised losses on one batch, and return the unweighted losses."""
        network, batch = self.network, Batch(*(tensor.to(self.device.name) for tensor in source_batch))
        with self.device.autocast():
            features, context = network(batch.mr, network.sample_dropout_masks(len(batch.mr), random))
        features = features.flatten(0, 3).index_select(0, batch.cells)
        terms = compute_voxel_losses(network.predict_heads(features), batch)
        terms |= compute_instance_losses(
            network.predict_offsets_mm(features), network.predict_level_logits(context), batch
        )
        torch.stack([LOSS_WEIGHTS[name] * term for name, term in terms.items()]).sum().backward()
        return {name: term.detach() for name, term in terms.items()}

    def make_example_images(self, step_input: StepInput) -> list[Tensor]:
        mr = 2 * self.patch_builder.build_batch(step_input[0][-1]).mr[:1].cpu().clamp(0, 1) - 1
        return [mr, translate_to_ct(self.network, self.device, torch.Generator(), mr.to(self.device.name))[0].cpu()]
