"""Plots of priors, posteriors and fits. They need matplotlib."""

from mapreg.plot._update import update

__all__ = ["update"]
