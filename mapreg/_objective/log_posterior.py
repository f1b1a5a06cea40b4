"""The function that is climbed."""

from typing import NamedTuple

from mapreg._objective.log_likelihood import LogLikelihood, Point
from mapreg._priors.penalty import Penalty
from mapreg._typing import Array


class LogPosterior(NamedTuple):
    """Log-likelihood plus log-prior, each measured down from the most it could be."""

    term: LogLikelihood
    prior: Penalty

    @property
    def quadratic(self) -> bool:
        """Whether it is a quadratic, but for kinks and bounds."""
        return self.term.quadratic and not self.prior.curved

    def value(self, point: Point) -> float:
        return point.value + self.prior.value(point.theta)

    def gradient(self, point: Point) -> Array:
        """The gradient without the prior's kinks."""
        if self.prior.only_l1:
            return point.gradient
        gradient: Array = point.gradient + self.prior.gradient(point.theta)
        return gradient

    def loss_scale(self, value: float) -> float:
        """What gains are measured against: the null loss, or less if the fit leaves under 1%."""
        null_loss = self.term.null_loss
        return max(-value, min(-100 * value, null_loss), 1e-6 * null_loss)
