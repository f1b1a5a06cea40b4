"""What is chosen around the mode: the dispersion, and scales by evidence or cross-validation."""
