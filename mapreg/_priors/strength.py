"""The strength that an estimator gives to each prior that has no scale of its own."""

from typing import NamedTuple

import numpy as np

from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks


class Strength(NamedTuple):
    """A scale, "evidence", or scikit-learn's alpha. With neither, the scale is the noise's."""

    prior_scale: float | str | None = None
    alpha: float | None = None
    mean_weight: float = 1.0  # the precision of a typical row, whose noise that is

    def applied(self, stated: PriorBlocks, dispersion: float, weight: float) -> PriorBlocks:
        """The priors with every scale filled in, but for those that the evidence is to choose."""
        if (alpha := self.alpha) is not None:
            return stated.filled(lambda prior: prior._at_alpha(alpha, dispersion, weight))
        if isinstance(self.prior_scale, str):
            return stated
        return stated.at_scale(self.prior_scale or (dispersion / self.mean_weight) ** 0.5)

    def needs_evidence(self, stated: PriorBlocks) -> bool:
        return isinstance(self.prior_scale, str) or any(block.learned for block in stated.items)

    def is_relative(self, stated: PriorBlocks) -> bool:
        """Whether some prior's scale follows the dispersion."""
        return self.prior_scale is None and any(block.tuned for block in stated.items)

    def dispersion_matters(self, stated: PriorBlocks) -> bool:
        """Whether the mode depends on the dispersion. Under `alpha` or flat priors it does not."""
        return self.needs_evidence(stated) or not all(map(self._cancels, stated.items))

    def _cancels(self, block: PriorBlock) -> bool:
        """Whether this log-prior times the dispersion is the same at every dispersion."""
        prior = block.prior
        if not block.tuned:
            return bool(np.isinf(block.values("scale")).all())
        if self.alpha is not None:
            return prior.quadratic or self.alpha == 0
        if self.prior_scale is None:
            return prior.quadratic and not prior.kink
        return self.prior_scale == np.inf
