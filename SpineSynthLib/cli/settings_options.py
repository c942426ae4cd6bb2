"""The `Settings` options that `run` and `batch` share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from SpineSynthLib.cli.common import DEFAULT_SETTINGS, DeviceOption, ModelOption
from SpineSynthLib.settings import Method, Settings

SamplesOption = Annotated[int, typer.Option(help="Monte Carlo dropout samples.")]
SeedOption = Annotated[int, typer.Option(help="The random seed; equal seeds give equal results.")]
MethodOption = Annotated[
    Method, typer.Option(help="The bone segmentation; otsu uses only a threshold and a median filter.")
]
SmoothingOption = Annotated[float, typer.Option(metavar="MM", help="The median filter size; 0 disables it.")]
FineGridOption = Annotated[bool, typer.Option("--fine-grid", help="Keep the volumes on the 1 mm working grid.")]
SeriesOption = Annotated[
    str | None,
    typer.Option(metavar="WHICH", help="A DICOM series (5, 5.2, 3,4,5 or a word such as T1), or a 4D file's volume."),
]
SegNrrdOption = Annotated[bool, typer.Option("--seg-nrrd", help="Also write a .seg.nrrd with names and colours.")]
DicomOption = Annotated[bool, typer.Option("--dicom", help="Also write DICOM. It contains the MR's patient data.")]


def _make_settings(
    series: SeriesOption = None,
    samples: SamplesOption = DEFAULT_SETTINGS.samples,
    seed: SeedOption = DEFAULT_SETTINGS.seed,
    device: DeviceOption = DEFAULT_SETTINGS.device,
    model: ModelOption = None,
    method: MethodOption = DEFAULT_SETTINGS.method,
    smoothing: SmoothingOption = DEFAULT_SETTINGS.smoothing_mm,
    fine_grid: FineGridOption = False,
    seg_nrrd: SegNrrdOption = False,
    dicom: DicomOption = False,
) -> Settings:
    return Settings(samples, seed, device, model, method, smoothing, fine_grid, series, seg_nrrd, dicom)


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate `command`: expose its `settings` parameter to Typer as one option per field of `Settings`."""
    settings_parameters = signature(_make_settings).parameters

    @wraps(command)
    def call_with_settings(**arguments: Any) -> None:  # noqa: ANN401
        settings = _make_settings(**{name: arguments.pop(name) for name in settings_parameters})
        command(settings=settings, **arguments)

    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if name == "settings":
            parameters.extend(settings_parameters.values())
        else:
            parameters.append(parameter)
    call_with_settings.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return call_with_settings
