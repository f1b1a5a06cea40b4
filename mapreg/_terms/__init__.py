"""The terms of a linear predictor: their columns, coefficients, levels and names."""
