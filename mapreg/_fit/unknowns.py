"""What the evidence is to learn of a model's priors, and Gaussian stand-ins for the others."""

from dataclasses import replace

import numpy as np

from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._priors.families import Gaussian
from mapreg._priors.prior_blocks import PriorBlock, PriorBlocks
from mapreg._priors.strength import Strength
from mapreg._typing import Array

ADVICE = (
    "Choose the scale with MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV "
    "instead."
)


class Unknowns:
    """A scale for each entry that asks, one that the tuned ones share, and any covariances.

    Priors are numbered by their place among the blocks. In `unit` every unknown is at one, and a
    Gaussian of equal scale takes the place of each prior that is `approximated`.
    """

    def __init__(
        self, stated: PriorBlocks, strength: Strength, weight: float, dispersion: float = 1.0
    ) -> None:
        """`dispersion` is a first guess, for the stand-ins."""
        self.stated = stated
        self.strength = strength
        self.weight = weight
        items = list(enumerate(stated.items))
        learned = [k for k, block in items if block.learned]
        self.correlated = [k for k in learned if len(stated.items[k].by_effect) > 1]
        self.members = [[k] for k in learned if k not in self.correlated]
        tuned = [k for k, block in items if block.tuned]
        if isinstance(strength.prior_scale, str) and tuned:
            self.members.append(tuned)
        for k in (k for members in self.members for k in members):
            require_gaussian(stated.items[k])
        if stated.flat:
            raise ValueError(
                "A flat prior has no scale for the evidence to choose, nor for "
                "MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV; and Fixed is "
                "flat. Use a Gaussian prior."
            )
        self.approximated = [k for k, block in items if not block.prior._suits_evidence]
        follows_noise = tuned if strength.prior_scale is None else []
        self.relative = [k for k in follows_noise if k not in self.approximated]
        at_one = self.filled(np.ones(len(self.members)), [1.0] * len(self.correlated))
        unit = strength.applied(at_one, 1.0, weight)
        guessed = strength.applied(at_one, dispersion, weight).items if self.approximated else []
        blocks = enumerate(unit.items)
        stand_ins = [_stand_in(guessed[k]) if k in self.approximated else b for k, b in blocks]
        self.unit = replace(unit, items=stand_ins)

    def filled(self, scales: Array, roots: list[Array] | list[float]) -> PriorBlocks:
        """The priors with these scales and Cholesky factors; other tuned ones are left alone."""
        pairs = zip(self.members, scales, strict=True)
        found = {k: float(scale) for group, scale in pairs for k in group}
        return self.stated.with_scales(found | dict(zip(self.correlated, roots, strict=True)))

    def mask(self, members: list[int], log_likelihood: LogLikelihood) -> Array:
        """A mask of these priors' terms: the coefficients, and then the rows of the coupling."""
        layout = log_likelihood.layout
        mask = np.zeros(layout.size, dtype=bool)
        for block in (self.unit.items[k] for k in members):
            mask[layout.places(block.columns)] = block.prior._separable_scale(1.0) < np.inf
        couplings = self.unit.couplings(layout)
        rows = (np.full(len(coupling.weights), k in members) for k, coupling in couplings.items())
        return np.concatenate([mask, *rows])


def _stand_in(block: PriorBlock) -> PriorBlock:
    prior = block.prior
    bounds = {"lower": prior.lower, "upper": prior.upper}
    return block._replace(
        prior=Gaussian(prior.mean, prior.scale, autoscale=prior.autoscale, **bounds)
    )


def require_gaussian(block: PriorBlock) -> None:
    """Refuse a prior whose own scale the evidence cannot choose."""
    prior = block.prior
    where = "" if block.key is None else f" for {block.key!r}"
    if not prior._suits_evidence:
        raise ValueError(
            f"The evidence needs a Gaussian prior to choose its scale, but the prior{where} is "
            f"{type(prior).__name__}. {ADVICE}"
        )
    if prior.lower is not None or prior.upper is not None:
        raise ValueError(
            f"The evidence cannot choose the scale of the prior{where}, because it has bounds "
            f"(positive=True sets one). {ADVICE}"
        )
