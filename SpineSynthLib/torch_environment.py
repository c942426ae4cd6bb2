"""Environment variables that torch and NumPy read when they are imported. Entry points set them before that."""

import os

TORCH_ENVIRONMENT = {
    "OMP_WAIT_POLICY": "passive",  # The default, spin-waiting, is slow when another process uses a core.
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's matrices are small here, so its extra threads only spin.
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors on Linux, which avoids most page faults.
}


def set_torch_environment() -> None:
    """Set each variable of `TORCH_ENVIRONMENT` that the user has not set."""
    for name, value in TORCH_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
