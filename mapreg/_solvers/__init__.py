"""Gradient ascent on a log-posterior. It knows no estimator, likelihood or family of priors."""

from mapreg._solvers.driver import Result, Settings, Status
from mapreg._solvers.maximise import SOLVERS, maximise

__all__ = ["SOLVERS", "Result", "Settings", "Status", "maximise"]
