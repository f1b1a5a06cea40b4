"""Symmetric linear algebra: Hessians, their factors, and conjugate gradients."""
