"""The quadratic subproblem of a proximal Newton step, and the ways to solve it."""

from mapreg._solvers.subproblem.base import Direction, Subproblem
from mapreg._solvers.subproblem.fallback import solve

__all__ = ["Direction", "Subproblem", "solve"]
