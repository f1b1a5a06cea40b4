"""The likelihood of ordered classes: a cumulative link model (McCullagh 1980)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import expit

from mapreg._likelihoods.curvature import Bordered, Curvature
from mapreg._likelihoods.family import Family
from mapreg._likelihoods.laws import law_of
from mapreg._likelihoods.response import Response
from mapreg._terms.layout import Predictor
from mapreg._terms.terms import label
from mapreg._typing import Array

END = 1e100  # stands for the infinite thresholds, and can be squared
REACH = 2.0  # beyond the outer thresholds, to which a damped curvature draws the scores back in


class Ordinal(Family):
    """Ordered classes, with ``P(y <= k) = F(threshold k - score)``.

    It is the `likelihood_` of `MAPOrdinalRegression`.

    Parameters
    ----------
    order : list
        The classes, from the lowest to the highest.
    link : {"logit", "probit", "cloglog"}, default="logit"
        The inverse of F.
    """

    support = "shares"
    nonpositive = observed = True
    owner = "MAPOrdinalRegression"

    def __init__(self, order: Sequence[Any], link: Any = "logit") -> None:
        self.order = order
        self.link = link

    @property
    def predictors(self) -> list[Predictor]:
        names = (f"threshold[{label(low)}|{label(high)}]" for low, high in pairwise(self.order))
        return [Predictor(intercept=False), *map(Predictor.parameter, names)]

    @property
    def _ranks(self) -> Array:
        """The rank of each class. Y holds its place among the classes once they are sorted."""
        return np.argsort(self.order)

    def tally(self, y: Array, weights: Array | None) -> tuple[Array, Array]:
        count = len(self.order)
        return np.arange(count), np.bincount(y, weights, count).astype(float)

    def strata(self, y: Array) -> Array:
        return y

    def start(self, y: Array, weights: Array) -> Array:
        mass = np.bincount(self._ranks[y], weights, len(self.order))
        if not mass.all():
            return np.full(len(mass), np.inf)
        return np.append(0, law_of(self.link).quantile(mass.cumsum()[:-1] / mass.sum()))

    def _ends(self, y: Array, scores: Array) -> tuple[Array, Array, Array]:
        """The thresholds below and above each row's class, less its score; and the first's place.

        That place is in the flat scores. For the lowest class it is that of the score itself.
        """
        ranks, count = self._ranks[y], scores.shape[1]
        places = ranks * count + np.arange(count)
        lower = np.where(ranks, scores.take(places) - scores[0], -END)
        upper = scores.take(places + count, mode="clip") - scores[0]
        return lower, np.where(ranks < len(scores) - 1, upper, END), places

    def _between(self, lower: Array, upper: Array, with_curvature: bool) -> list[Array]:
        """The logarithm of F(upper) - F(lower), its two slopes, and perhaps minus its Hessian.

        It is that of F(upper) (1 - F(lower)) (1 - their odds ratio), in which nothing cancels.
        """
        law = law_of(self.link)
        below_low, above_low = law.below(lower), law.above(lower)
        below_high, above_high = law.below(upper), law.above(upper)
        gap = (below_high.value - above_high.value) - (below_low.value - above_low.value)
        share = -np.expm1(-gap)  # negative if the thresholds have crossed
        odds = np.exp(-gap) / share
        rise_low = below_low.slope - above_low.slope
        rise_high = below_high.slope - above_high.slope
        found = [
            below_high.value + above_low.value + np.log(share),
            above_low.slope - odds * rise_low,
            below_high.slope + odds * rise_high,
        ]
        if not with_curvature:
            return found
        bend = odds / share
        of_low = above_low.curvature - odds * (below_low.curvature - above_low.curvature)
        of_high = below_high.curvature + odds * (below_high.curvature - above_high.curvature)
        of_both = -bend * rise_low * rise_high
        return [of_low + bend * rise_low**2, of_high + bend * rise_high**2, of_both]

    def row_terms(self, response: Response, scores: Array) -> tuple[Array, Array]:
        lower, upper, places = self._ends(response.y, scores)
        values, by_lower, by_upper = self._between(lower, upper, False)
        slopes = _laid_out(places, len(scores), by_lower, by_upper)
        slopes[0] = -by_lower - by_upper
        return values, slopes

    def row_curvature(self, response: Response, scores: Array) -> Curvature:
        lower, upper, places = self._ends(response.y, scores)
        with np.errstate(all="ignore"):
            of_lower, of_upper, of_both = self._between(lower, upper, True)
        diagonal = _laid_out(places, len(scores), of_lower, of_upper)
        diagonal[0] = (of_lower + of_upper + 2 * of_both).clip(0)
        border = _laid_out(places, len(scores), -of_lower - of_both, -of_upper - of_both)
        neighbours = _laid_out(places, len(scores), of_both, 0.0)
        return Bordered(diagonal, np.concatenate([border[1:], neighbours[1:-1]]))

    def damped_curvature(self, response: Response, scores: Array) -> Curvature:
        near = scores[0].clip(scores[1] - REACH, scores[-1] + REACH)
        return self.row_curvature(response, np.vstack([near, scores[1:]]))

    def pace(self, scores: Array) -> float:
        return law_of(self.link).pace

    def log_probabilities(self, scores: Array) -> Array:
        """By class, in sorted order, and by row."""
        return np.array([self._of_class(place, scores)[0] for place in range(len(self.order))])

    def _of_class(self, place: int, scores: Array) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            y = np.full(scores.shape[1], place)
            values, slopes = self.row_terms(Response(y), scores.astype(float, copy=False))
        return np.fmax(values, -END), slopes  # far out, two thresholds round to one

    def expected_value(self, scores: Array) -> Array:
        """The probability of each class or, of two, of the second."""
        below = np.exp(law_of(self.link).below(scores[1:] - scores[0]).value)
        chances = np.diff(below, axis=0, prepend=0, append=1)[self._ranks]
        return np.asarray(chances[1] if len(chances) == 2 else chances)

    def interval(self, scores: Array, roots: Array, quantile: float, dispersion: float) -> Array:
        return self.mean_interval(scores, roots, quantile)

    def mean_interval(self, scores: Array, roots: Array, quantile: float) -> Array:
        """For each probability, by the delta method on the class's log-odds against the rest."""
        ends = []
        for place in range(len(scores) == 2, len(scores)):
            values, slopes = self._of_class(place, scores)
            rest = np.maximum(-np.expm1(values), 1 / END)
            widths = np.linalg.norm(np.einsum("ki,kir->ir", np.nan_to_num(slopes), roots), axis=1)
            ends.append(
                expit(values - np.log(rest) + np.outer([-quantile, quantile], widths / rest))
            )
        return np.stack(ends, axis=-1)

    def cdf_jump(self, response: Response, scores: Array) -> tuple[Array, Array]:
        ends = self._ends(response.y, scores)[:2]
        below, at = (np.exp(law_of(self.link).below(end).value) for end in ends)
        return below, at


def _laid_out(places: Array, n_scores: int, lower: Array, upper: Array | float) -> Array:
    """By score and row, a value for each row's two thresholds. The first row is left to be set."""
    table = np.zeros((n_scores + 1) * len(places))
    table[places] = lower
    table[places + len(places)] = upper
    return table.reshape(n_scores + 1, -1)[:-1]
