"""A test double of the Slicer application: the real MRML libraries, with PySide6 adapted to PythonQt's interface."""
