"""The priors that a formula's offsets, smooths and random effects have unless a key names them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mapreg._priors.base import Prior
from mapreg._priors.families import Fixed, Gaussian
from mapreg._priors.joint import CorrelatedEffects, RandomWalk
from mapreg._terms.columns import Columns


def default_priors(columns: Columns, terms: list[int]) -> Iterator[tuple[str, Prior, list[int]]]:
    """A key, a prior and the terms that it covers, for each of these terms or set of them."""
    together = defaultdict(list)
    for j in terms:
        together[columns.definition(j).correlated or j].append(j)
    for members in together.values():
        term = columns.definition(members[0])
        if len(members) > 1:
            correlated = CorrelatedEffects(np.eye(len(members)))._with(scale="evidence")
            yield str(term.correlated), correlated, members
        elif term.role == "smooth":
            yield term.name, RandomWalk("evidence", order=2), members
        else:
            yield term.name, Fixed(1) if term.role == "offset" else Gaussian(0, "evidence"), members
