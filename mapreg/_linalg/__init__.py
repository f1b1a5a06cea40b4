"""Symmetric linear algebra: curvatures, their factors, and what they cost."""
