"""Plots of priors, posteriors and fits. They need matplotlib."""

from mapreg.plot._coefficients import coefficients
from mapreg.plot._effects import effects
from mapreg.plot._path import path, validation_curve
from mapreg.plot._residuals import residuals
from mapreg.plot._update import update

__all__ = ["coefficients", "effects", "path", "residuals", "update", "validation_curve"]
