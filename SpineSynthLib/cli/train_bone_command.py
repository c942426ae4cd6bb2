"""The command that trains the bone network."""

from pathlib import Path
from typing import Annotated

import typer

from SpineSynthLib.cli.common import show_progress_bar

app = typer.Typer()


@app.command()
def train_bone(
    data: Annotated[Path, typer.Argument(help="A data directory with labelled CT; see docs/bone-network.md.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")],
    steps: Annotated[int, typer.Option(min=20, help="Batches of 8 examples.")] = 2500,
    examples: Annotated[int, typer.Option(min=1, help="The number of augmented blocks to train on.")] = 1000,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train the network that renders cortex and marrow from vertebra labels."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with show_progress_bar() as progress:
        from SpineSynthLib.training.bone.trainer import BoneTrainingConfig, load_labelled_cts, train_bone_network
        from SpineSynthLib.training.config import SupervisedConfig
        from SpineSynthLib.training.data.sources import find_sources

        progress("Reading the CTs", 0)
        subjects = load_labelled_cts(find_sources(SupervisedConfig(output=output.parent, data=[data])), seed)
        train_bone_network(subjects, output, BoneTrainingConfig(steps, examples, seed), progress)
    print(f"The weights are in {output}")
