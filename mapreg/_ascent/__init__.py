"""Gradient ascent on a log-posterior. It knows no estimator, likelihood or family of priors."""

from mapreg._ascent.loop import Result, Settings, Status
from mapreg._ascent.solvers import SOLVERS, maximise

__all__ = ["SOLVERS", "Result", "Settings", "Status", "maximise"]
