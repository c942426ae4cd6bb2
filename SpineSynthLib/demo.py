"""The `demo` workflow: run the pipeline on a phantom and draw an overview image of the result."""

from pathlib import Path
from tempfile import TemporaryDirectory

from SpineSynthLib import runs
from SpineSynthLib.imaging.image_io import write_volume
from SpineSynthLib.imaging.resampling import resample_labels, resample_volume
from SpineSynthLib.progress import ProgressCallback, ignore_progress, scale_progress
from SpineSynthLib.reporting.colour_maps import HEAT_COLOUR_STOPS
from SpineSynthLib.reporting.figures import ALEATORIC_RANGE_HU, CT_RANGE_HU, EPISTEMIC_RANGE_HU, save_overview
from SpineSynthLib.reporting.sections import Panel
from SpineSynthLib.settings import Settings
from SpineSynthLib.training.phantom import PhantomSpec, make_phantom
from SpineSynthLib.validation.metrics import compute_dice


def run_demo(
    output_directory: Path, spec: PhantomSpec, settings: Settings, progress: ProgressCallback = ignore_progress
) -> float:
    """Write the results, the phantom's volumes and demo.png to `output_directory`.

    Return the Dice score of the predicted spine mask against the phantom's reference mask.
    """
    progress("Making the phantom", 0)
    phantom = make_phantom(spec)
    mr = phantom.mr(seed=spec.seed)
    with TemporaryDirectory() as temporary_directory:
        scan_path = Path(temporary_directory, "phantom.nrrd")
        write_volume(mr, scan_path)
        result = runs.run(scan_path, output_directory, settings, scale_progress(progress, 0.1, 0.85))

    progress("Drawing", 0.85)
    for name, volume in (("mr", mr), ("ct", phantom.ct), ("vertebrae", phantom.vertebrae)):
        write_volume(volume, output_directory / f"phantom_{name}.nii.gz")
    labels = result.spine.labels
    epistemic_title = f"Epistemic, to {EPISTEMIC_RANGE_HU[1]} HU"
    aleatoric_title = f"Aleatoric, to {ALEATORIC_RANGE_HU[1]} HU"
    panels = [
        Panel("Phantom MR", resample_volume(mr, labels.grid).array, 0, 1, outlined=True),
        Panel("Synthetic CT", result.ct.array, *CT_RANGE_HU),
        Panel("Phantom's true CT", resample_volume(phantom.ct, labels.grid).array, *CT_RANGE_HU),
        Panel(epistemic_title, result.epistemic.array, *EPISTEMIC_RANGE_HU, HEAT_COLOUR_STOPS),
        Panel(aleatoric_title, result.aleatoric.array, *ALEATORIC_RANGE_HU, HEAT_COLOUR_STOPS),
    ]
    save_overview(output_directory / "demo.png", panels, labels, result.spine.surfaces)
    return compute_dice(labels.array > 0, resample_labels(phantom.vertebrae, labels.grid).array > 0)
