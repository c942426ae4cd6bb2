"""The module panel, one file for each section of Resources/UI/SpineSynth.ui."""

from typing import Any

type Widget = Any
"""A PythonQt-wrapped Qt object, or the namespace of the .ui file's widgets. Qt properties are attributes."""
