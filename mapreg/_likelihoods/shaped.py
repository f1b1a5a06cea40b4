"""What the families share whose shape, scale or precision is climbed with the coefficients."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from math import inf
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize

from mapreg._likelihoods.curvature import ByRow, Curvature, Diagonal
from mapreg._likelihoods.family import Family, ReadRows
from mapreg._likelihoods.response import Response
from mapreg._terms.layout import Predictor
from mapreg._typing import Array


class Shaped(Family):
    """A family whose `_parameter`, unless it is given, is the exponential of a last, free score.

    So errors, streams and mixed models allow for it as for any coefficient. The private methods
    always see that score, and take a row's precision as a shift of the scores.
    """

    observed = True
    _is_free = False  # whether it is still a score, although a fit has filled it in
    _by_precision: tuple[float, ...]  # each score's shift, over the logarithm of a precision
    # A perfect fit drives the last score on for ever. Past these it meets a quadratic wall.
    _limits = -inf, inf

    @abstractmethod
    def _terms(self, y: Array, scores: Array) -> tuple[Array, Array]:
        """Each row's log-density and its gradient."""

    @abstractmethod
    def _information(self, y: Array, scores: Array, observed: bool) -> Array:
        """By score, score and row: minus the Hessian, or else a semi-definite stand-in."""

    @abstractmethod
    def _start(self, y: Array, weights: Array) -> Array: ...

    @abstractmethod
    def _jump(self, y: Array, scores: Array) -> tuple[Array, Array]:
        """As `cdf_jump`."""

    def _best(self, y: Array, scores: Array) -> Array:
        """The scores that suit each y best, at the same parameter."""
        self._lacks("deviance, so give a search a scoring")

    @property
    def _linear(self) -> list[Predictor]:
        return [Predictor()]

    @property
    def _value(self) -> float:
        """The parameter, or 1 until it is estimated."""
        return float((self._parameter and getattr(self, self._parameter)) or 1)

    @property
    def free_parameter(self) -> str | None:
        name = self._parameter
        return name if name and (self._is_free or getattr(self, name) is None) else None

    @property
    def predictors(self) -> Sequence[Predictor]:
        name = self.free_parameter
        return self._linear + [Predictor.parameter(f"log({name})")] * bool(name)

    def is_collapsed(self, intercepts: Array) -> bool:
        low, high = self._limits
        return bool(self.free_parameter and not low <= intercepts[-1] <= high)

    def with_scores(self, count: int) -> Self:
        freed = copy(self)
        freed._is_free = count > len(self._linear)
        return freed

    def estimates(self, intercepts: Array, read: ReadRows) -> dict[str, Any]:
        name = self.free_parameter
        return {name: float(np.exp(intercepts[-1]))} if name else {}

    def _check(self) -> None:
        super()._check()
        if self._value == inf:
            raise ValueError(f"{type(self).__name__}'s {self._parameter} must be finite.")

    def _arguments(self, response: Response, scores: Array) -> tuple[Array, Array, Any]:
        """Y and all the scores, and what the results are divided by, as weights multiply them."""
        if self._parameter and not self.free_parameter:
            scores = np.vstack([scores, np.full(scores.shape[1], np.log(self._value))])
        if response.precisions is None:
            return response.y, scores, None
        precisions = np.where(response.precisions > 0, response.precisions, 1)
        y = response.y * precisions if self.support == "counts" else response.y
        shifts = np.outer(self._by_precision[: len(scores)], np.log(precisions))
        return y, scores + shifts, precisions

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        y, every, precisions = self._arguments(response, scores)
        values, slopes = self._terms(y, every)
        slopes = slopes[: len(scores)]
        if self.is_collapsed(scores[:, 0]):
            beyond = scores[-1] - scores[-1].clip(*self._limits)
            values, slopes[-1] = values - beyond**2 / 2, slopes[-1] - beyond
        return (
            (values, slopes) if precisions is None else (values / precisions, slopes / precisions)
        )

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        return self._curvature_of(response, scores, observed=False)

    def row_information(self, response: Response, scores: Array) -> Curvature:
        return self._curvature_of(response, scores, observed=True)

    def _curvature_of(self, response: Response, scores: Array, observed: bool) -> Curvature:
        y, every, precisions = self._arguments(response, scores)
        with np.errstate(all="ignore"):
            entries = self._information(y, every, observed)[: len(scores), : len(scores)]
        entries[-1, -1] += self.is_collapsed(scores[:, 0])
        entries = entries if precisions is None else entries / precisions
        return ByRow.of(entries) if len(scores) > 1 else Diagonal(entries[0])

    def pace(self, scores: Array) -> Array | float | None:
        return 1.0

    def start(self, y: Array, weights: Array) -> Array:
        with np.errstate(divide="ignore"):
            return self._start(y, weights)[: self.n_scores]

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        return self._jump(*self._arguments(Response(response.y, None, response.mass), scores)[:2])

    def deviance_sum(self, response: Response, scores: Array) -> Array:
        return np.array(np.nan)

    def deviance_explained(self, response: Response, scores: Array) -> float:
        """All three fits have this one's parameter."""
        response, scores = response.counted(scores)
        y, every, precisions = self._arguments(response, scores)
        copies = response.mass if precisions is None else np.ones(len(y))
        peak = copies @ self._terms(y, self._best(y, every))[0]
        count = len(self._linear)
        constant = scores.copy()

        def lost(intercepts: Array) -> tuple[float, Array]:
            constant[:count] = intercepts[:, None]
            value, slopes = self.value_and_gradient(response, constant)
            return (peak - value) / copies.sum(), -slopes[:count].sum(axis=1) / copies.sum()

        found = (peak - self.value_and_gradient(response, scores)[0]) / copies.sum()
        if y.min() == y.max():  # nothing to explain, so only a perfect fit scores, as for R²
            return float(found < 1e-9)
        first = self.start(response.y, response.mass)[:count]
        return float(1 - found / minimize(lost, first, jac=True, tol=1e-7).fun)
