"""The distribution of the coefficients about a mode, and what is reported of it."""
