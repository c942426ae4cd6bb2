"""The generator: network, model file, device selection and Monte Carlo sampling."""
