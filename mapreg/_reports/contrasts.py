"""The rows of a summary, each a weighted sum of coefficients."""

from collections import Counter
from collections.abc import Mapping
from difflib import get_close_matches
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from mapreg._posterior.marginals import Marginals
from mapreg._posterior.public import Posterior
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._typing import Array

EXAMPLE = "{'label': {'name': 1, 'other name': -1}}"


class Derived(NamedTuple):
    """Functions of the coefficients, to first order about the mode."""

    names: list[str]
    gradients: Any  # sparse, in the order of the posterior's names
    sampled: Any  # their part in random effects that stand for fresh draws from their prior
    values: Array
    deviations: Array  # of any part that is independent of the coefficients


class Combinations(NamedTuple):
    """Sparse `weights` on one state's coefficients, and the limits that their bounds imply.

    To each is added an independent normal term, with a mean and a deviation. And each may stand
    for other levels of the random effects, on which it has the weights `sampled`.
    """

    weights: Any
    limits: Array
    constants: Array | float
    deviations: Array | float
    sampled: Any = None

    @classmethod
    def of(
        cls,
        part: Marginals,
        weights: Any,
        constants: Array | float = 0,
        deviations: Array | float = 0,
    ) -> Self:
        weights = sparse.csr_array(weights)
        weights.eliminate_zeros()  # or an infinite bound would give NaN
        bounds = np.array([part.penalty.lower, part.penalty.upper])[:, weights.indices]
        terms = weights.data * np.where(weights.data > 0, bounds, bounds[::-1])
        rows = np.repeat(np.arange(weights.shape[0]), np.diff(weights.indptr))
        limits = [np.bincount(rows, side, weights.shape[0]) for side in terms]
        ends = np.where(np.greater(deviations, 0), [[-np.inf], [np.inf]], np.add(limits, constants))
        return cls(weights, ends, constants, deviations)

    def sampling_variances(self, part: Marginals, priors: PriorBlocks) -> Array | float:
        """What fresh draws of the `sampled` levels from these priors add."""
        if self.sampled is None or not self.sampled.nnz:
            return 0.0
        root = priors.covariance_root({k: priors.items[k].by_effect for k in priors.random_effects})
        layout = part.layout
        table = layout.table(np.arange(layout.size), -1)[:, layout.intercept :]
        parts = (
            self.sampled[:, places[places >= 0]] @ root.tocsr()[places >= 0] for places in table
        )
        return np.asarray(sum(each.power(2).sum(axis=1) for each in parts))

    @property
    def testable(self) -> Array:
        """Whether each can lie on both sides of zero."""
        return np.asarray((self.limits[0] < 0) & (self.limits[1] > 0))


def against(posterior: Posterior, reference: Any) -> tuple[list[str], Any, str | None]:
    """The names and weights of each other class less the `reference`, and that class's name."""
    names = posterior.names
    classes = posterior._rivals
    every = sparse.eye_array(len(names), format="csr")
    if reference is None:
        return names, every, None
    if classes is None:
        raise ValueError(
            "reference is one of a logistic regression's classes; this model has none."
        )
    labels = classes.tolist()
    if np.ndim(reference) or reference not in labels:
        raise ValueError(f"reference must be one of the classes {labels}; got {reference!r}.")
    place = labels.index(reference)
    if len(labels) == 2:
        return names, every * (1 - 2 * place), str(classes[place])
    places = np.arange(len(names)).reshape(len(labels), -1)
    others = np.delete(places, place, axis=0).ravel()
    weights = every[others] - every[np.tile(places[place], len(labels) - 1)]
    return [names[j] for j in others], weights, str(classes[place])


def contrast_weights(contrasts: Any, names: list[str]) -> tuple[list[str], Any]:
    """The label of each contrast, and its sparse weights on the named rows."""
    if not (isinstance(contrasts, Mapping) and contrasts):
        raise ValueError(f"contrasts must be like {EXAMPLE}; got {contrasts!r}.")
    places = {name: j for j, name in enumerate(names)}
    counts = Counter(names)
    weights = sparse.dok_array((len(contrasts), len(names)))
    for row, (label, terms) in enumerate(contrasts.items()):
        if not (hasattr(terms, "items") and len(terms)):
            raise ValueError(f"contrasts must be like {EXAMPLE}; {label!r} has {terms!r}.")
        for name, weight in terms.items():
            subject = f"The contrast {label!r} names {name!r}"
            if name not in places:
                near = get_close_matches(str(name), names, cutoff=0.5) or names[:3]
                raise ValueError(
                    f"{subject}, which is not among summary().names. Some that are: {near}."
                )
            if counts[name] > 1:
                raise ValueError(f"{subject}, which is ambiguous. Rename that column.")
            if not (isinstance(weight, Real) and np.isfinite(float(weight))):
                raise ValueError(f"{subject} with the weight {weight!r}; give a finite number.")
            weights[row, places[name]] = weight
    return [str(label) for label in contrasts], sparse.csr_array(weights)
