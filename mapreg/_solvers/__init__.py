"""Ascent on a log-posterior. It knows no estimator, likelihood, family of priors or layout of X."""

from mapreg._solvers.driver import Result, Settings, Status
from mapreg._solvers.maximise import SOLVERS, maximise

__all__ = ["SOLVERS", "Result", "Settings", "Status", "maximise"]
