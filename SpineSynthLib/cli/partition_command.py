"""The command that trains the partition into body and posterior elements."""

from pathlib import Path
from typing import Annotated

import typer

from SpineSynthLib.cli.common import show_progress_bar

app = typer.Typer()


@app.command()
def train_partition(
    data: Annotated[Path, typer.Argument(help="A data directory with a manifest.csv; see docs/training.md.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")],
    steps: Annotated[int, typer.Option(min=20, help="The number of batches, of 32 vertebrae each.")] = 2000,
    supervision: Annotated[float, typer.Option(min=0, help="The weight of the loss on known bodies.")] = 1.0,
    shape: Annotated[float, typer.Option(min=0, help="The weight of the autoencoder's loss.")] = 0.3,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="Faster on a CPU that has BF16.")] = False,
    seed: int = 0,
) -> None:
    """Train the network that partitions vertebrae into body and posterior elements."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with show_progress_bar() as progress:
        from SpineSynthLib.training.partition import examples, trainer

        progress("Reading the masks", 0)
        config = trainer.PartitionConfig(steps, supervision, shape, bfloat16, seed)
        trainer.train_partition(list(examples.generate_examples(data)), output, config, progress)
    print(f"The weights are in {output}")
