"""The 3D Slicer integration: the logic on MRML nodes, the panel, and the worker process."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The directory that contains SpineSynthLib, Resources and pyproject.toml, in a checkout or an installed extension."""
