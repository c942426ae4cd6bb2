import math
from itertools import product

import numpy as np
import pytest
import torch

from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.progress import ignore_progress
from SpineSynthLib.settings import Settings
from SpineSynthLib.synthesis.device import Device
from SpineSynthLib.synthesis.inference import run_inference
from SpineSynthLib.synthesis.model_file import load_model
from SpineSynthLib.synthesis.thesis_generator import ThesisArchitecture, ThesisGenerator
from SpineSynthLib.training.config import ThesisConfig, read_config
from SpineSynthLib.training.cyclegan.objective import (
    Discriminators,
    LossWeights,
    compute_aleatoric_cycle_loss,
    compute_gradient_correlation,
    compute_least_squares_loss,
    make_patch_discriminator,
)
from SpineSynthLib.training.cyclegan.unpaired_dataset import equalise_histogram
from SpineSynthLib.training.distributed import ProcessGroup
from SpineSynthLib.training.optimiser import compute_learning_rate
from SpineSynthLib.training.trainer import train_generator

CONFIG = """
preset = "thesis"
mr = "mr"
ct = "ct"
steps = 2
patches = 1
workers = 0
checkpoint_every = 1
patch_size = [32, 32, 32]
width = 2
discriminator_width = 2
device = "cpu"
"""


def make_image_pair(seed=0):
    return torch.rand(2, 1, 1, 32, 32, 32, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def test_thesis_generator_has_published_parameter_count():
    assert sum(value.numel() for value in ThesisGenerator(ThesisArchitecture()).parameters()) == 7_775_532


def test_discriminator_has_46_voxel_receptive_field_and_unit_spectral_norm():
    torch.manual_seed(0)
    discriminator, image = make_patch_discriminator(2), torch.randn(1, 1, 56, 56, 56, requires_grad=True)
    discriminator(image)[0, 0, 4, 4, 4].backward()
    assert (np.ptp(image.grad[0, 0].nonzero().numpy(), axis=0) + 1).tolist() == [46, 46, 46]
    assert torch.linalg.matrix_norm(discriminator[2].weight.flatten(1), 2).item() == pytest.approx(1, abs=0.05)


def test_loss_terms_match_worked_example():
    assert compute_least_squares_loss(torch.tensor([0.5, 2.0]), 1).item() == pytest.approx((0.25 + 1) / 2)
    actual = compute_aleatoric_cycle_loss(
        torch.tensor([0.3, 0.0]), torch.tensor([0.5, 1.0]).log(), torch.tensor([0.1, -0.4])
    )
    assert actual.item() == pytest.approx((0.2 / 0.5 + math.log(0.5) / 2 + 0.4) / 2)
    z, y, x = (index[None, None].float() ** 2 for index in torch.from_numpy(np.indices((4, 5, 6))))
    assert compute_gradient_correlation(z + y + x, 3 * (z + y + x) + 7).item() == pytest.approx(1)
    assert compute_gradient_correlation(z + y + x, z + y - x).item() == pytest.approx(1 / 3)
    terms = {"adversarial": torch.tensor(1.0), "cycle": torch.tensor(0.2), "gradient": torch.tensor(0.6)}
    assert LossWeights(gamma=0.5).compute_total(terms).item() == pytest.approx(1 + 10 * 0.2 + 0.5 * 0.6)


def test_unsigned_gradient_correlation_accepts_inverted_contrast_but_not_unrelated_image():
    image, unrelated = make_image_pair()
    assert compute_gradient_correlation(image, -image).item() == pytest.approx(-1)
    assert compute_gradient_correlation(image, -image, signed=False).item() == pytest.approx(1)
    assert compute_gradient_correlation(image, unrelated, signed=False) < 0.05


def test_generator_losses_combine_both_cycles():
    mr, ct = make_image_pair()
    discriminators = Discriminators(2, Device("cpu"), ProcessGroup())
    discriminators.networks = torch.nn.ModuleDict({"mr": torch.nn.Identity(), "ct": torch.nn.Identity()})

    def to_ct(image):
        return image / 2, torch.full_like(image, math.log(2))

    def to_mr(image):
        return -image, torch.zeros_like(image)

    actual, *_ = discriminators.compute_generator_losses(to_ct, to_mr, mr, ct, LossWeights(0.5))
    assert actual["adversarial"] == pytest.approx(((mr / 2 - 1) ** 2).mean() + ((ct + 1) ** 2).mean())
    assert actual["cycle"] == pytest.approx(1.5 * mr.abs().mean() + 0.75 * ct.abs().mean() + math.log(2) / 2)
    assert actual["gradient"] == pytest.approx(1, abs=1e-5)
    without_uncertainty, *_ = discriminators.compute_generator_losses(
        to_ct, to_mr, mr, ct, LossWeights(0.5, uncertainty=False)
    )
    assert without_uncertainty["cycle"] == pytest.approx(1.5 * mr.abs().mean() + 1.5 * ct.abs().mean())
    unsigned, *_ = discriminators.compute_generator_losses(
        to_ct, to_mr, mr, ct, LossWeights(0.5, signed_gradients=False)
    )
    assert unsigned["gradient"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("term", ["adversarial", "cycle", "gradient"])
def test_loss_term_reaches_both_generators_and_decreases(term):
    torch.manual_seed(0)
    networks = torch.nn.ModuleList(ThesisGenerator(ThesisArchitecture(2)) for _ in range(2))
    discriminators, optimiser = (
        Discriminators(2, Device("cpu"), ProcessGroup()),
        torch.optim.Adam(networks.parameters(), 1e-4),
    )
    discriminators.networks.eval()
    translators = [
        lambda image, network=network: network(image, torch.Generator().manual_seed(0)) for network in networks
    ]
    before = discriminators.compute_generator_losses(*translators, *make_image_pair(), LossWeights(0.5))[0][term]
    before.backward()
    assert all(network.downs[0][0][0].weight.grad.abs().max() > 0 for network in networks)
    assert all(value.grad is None for value in discriminators.networks.parameters())
    optimiser.step()
    assert discriminators.compute_generator_losses(*translators, *make_image_pair(), LossWeights(0.5))[0][term] < before


def test_update_weights_reduces_discriminator_loss():
    torch.manual_seed(0)
    discriminators, (real, _) = Discriminators(2, Device("cpu"), ProcessGroup()), make_image_pair()
    losses = [
        discriminators.update_weights(real + 1, real + 1, real - 1, real - 1, learning_rate=0.01) for _ in range(25)
    ]
    assert losses[-1] < 0.3 * losses[0]


def test_learning_rate_is_constant_then_decays_linearly(tmp_path):
    config = ThesisConfig(output=tmp_path, mr=tmp_path, steps=200)
    assert [compute_learning_rate(config, step) for step in (0, 100, 150, 200)] == pytest.approx([2e-4, 2e-4, 1e-4, 0])


def test_equalise_histogram_gives_uniform_distribution():
    actual = equalise_histogram(np.random.default_rng(0).exponential(size=20000))
    np.testing.assert_allclose(np.histogram(actual, 4)[0], 5000, rtol=0.02)


@pytest.fixture(scope="module")
def run_directory(phantom, phantom_mr, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("thesis")
    for name, volume in (("mr", phantom_mr), ("ct", phantom.ct)):
        (run_directory / name).mkdir()
        write_volume(volume.crop(np.s_[100:164, 30:110, 30:78]), run_directory / name / "one.nii")
    return run_directory


def train_thesis_preset(run_directory, name, extra_settings="", progress=ignore_progress):
    (run_directory / "train.toml").write_text(f"{CONFIG}output = '{name}'\n{extra_settings}")
    return train_generator(read_config(run_directory / "train.toml"), progress)


def test_ablations_and_gamma_give_distinct_weights(run_directory):
    switches = [f"gradient_consistency = {a}\nuncertainty = {b}" for a, b in product(("true", "false"), repeat=2)]
    files = [
        train_thesis_preset(run_directory, f"ablation{index}", extra_settings)
        for index, extra_settings in enumerate([*switches, "gamma = 1.0"])
    ]
    assert len({load_model(file).generator.downs[0][0][0].weight.detach().numpy().tobytes() for file in files}) == 5


def test_thesis_run_resumes_exactly_and_model_synthesizes(run_directory, phantom_mr):
    def stop_in_step_2(stage, fraction):
        if stage == "Training" and fraction == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_thesis_preset(run_directory, "stopped", progress=stop_in_step_2)
    resumed, uninterrupted = (
        train_thesis_preset(run_directory, "stopped"),
        train_thesis_preset(run_directory, "straight"),
    )
    torch.testing.assert_close(
        *(load_model(file).generator.state_dict() for file in (resumed, uninterrupted)), rtol=0, atol=0
    )

    scan = phantom_mr.crop(np.s_[60:210, 50:70, 40:60])
    output, *_ = run_inference(load_model(uninterrupted), scan, Settings(samples=3), ignore_progress)
    assert output.ct.array.shape == scan.array.shape
    assert np.abs(output.ct.array).max() <= 1000
    assert output.epistemic.array.mean() > 0
    assert output.aleatoric.array.min() > 0
