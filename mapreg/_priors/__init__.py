"""Priors: the families, their assignment to columns, and the arrays that the ascent reads."""
