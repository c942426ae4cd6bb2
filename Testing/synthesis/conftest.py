import pytest
import torch

from SpineSynthLib.synthesis.network import Architecture, Generator


@pytest.fixture
def generator():
    """Return a small, untrained generator whose heads have non-zero weights."""
    torch.manual_seed(0)
    network = Generator(Architecture((8, 8, 16, 16), 8, dropout=0.2)).initialise_weights()
    for name, value in network.named_parameters():
        if "head" in name or name.endswith("bias"):
            torch.nn.init.normal_(value, std=0.3)
    return network
