"""SpineSynth: synthetic CT, uncertainty and a 3D spine from spine MR."""

__version__ = "0.1.0"

DISCLAIMER = "Research software, not a medical device. Not for diagnosis or treatment."
