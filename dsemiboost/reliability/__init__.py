"""NumPy kernels that keep estimates and confidences true: calibration, leakage, bias, novelty."""
