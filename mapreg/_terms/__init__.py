"""The columns of X as a model sees them: their coefficients, levels and names."""
