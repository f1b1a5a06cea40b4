"""The posterior that a fitted model keeps."""

from collections.abc import Mapping
from numbers import Integral
from types import MappingProxyType
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from sklearn.utils import check_random_state

from mapreg._caching import cached_property
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.state import PosteriorState
from mapreg._saving.packing import packed, unpacked
from mapreg._saving.saved import Saved
from mapreg._saving.schema import plain, typed
from mapreg._typing import Array


class Posterior(Saved):
    """The distribution of a fitted model's coefficients: its `posterior_`.

    It holds the likelihood's Hessian and the priors, and works out the rest when first asked.
    The intercept comes first, then the columns; several classes or targets follow one another.

    Attributes
    ----------
    names : list of str
        The name of each coefficient, led by its class or target where there are several.
    mean : ndarray of shape (n_coefficients,)
        The posterior mean. It is the fitted mode under Gaussian and flat priors without bounds.
    variance : ndarray of shape (n_coefficients,)
        The posterior variance, which needs no matrix of coefficients by coefficients.
    covariance : ndarray of shape (n_coefficients, n_coefficients)
        The posterior covariance, with the noise held at its estimate.
    """

    _targets: list[Any] | None = None  # the labels of y's columns, if it had any
    # By the name of each category column: its levels, and for each target a new level's mean and
    # variance, if the prior gives it any.
    _levels: Mapping[str, list[Any]] = MappingProxyType({})
    _unseen: Mapping[str, Array] = MappingProxyType({})
    _knots: Mapping[str, list[float]] = MappingProxyType({})  # each smooth's span and centre

    def __init__(
        self, states: list[PosteriorState], columns: Array | None, classes: Array | None
    ) -> None:
        self._states = states  # one for each target, or one for a classifier
        self._columns = columns  # the names of the coefficients, if X had names or levels
        self._classes = classes  # None for a regression

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what has been worked out, so that asking for it changes no copy or hash."""
        state = {name: value for name, value in super().__getstate__().items() if name != "_parts"}
        return state | {"_states": packed(plain(self._states), {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._states = typed(list[PosteriorState], unpacked(self._states, {}))

    def __repr__(self) -> str:
        return f"<Posterior of {len(self.names)} coefficients>"

    @property
    def names(self) -> list[str]:
        """The name of each coefficient."""
        layout = self._states[0].origin.layout
        columns = self._columns
        names = [f"x{j}" for j in range(layout.n_features)] if columns is None else columns
        if len(self._states) > 1:
            targets = [[f"y{k}"] for k in range(len(self._states))]
        elif layout.shift_invariant and self._classes is not None:
            targets = [[str(label) for label in self._classes]]
        else:
            targets = [layout.names or [""] * layout.n_scores]
        return [name for scores in targets for name in layout.coefficient_names(names, scores)]

    @property
    def _rivals(self) -> Array | None:
        """The classes, if their odds against each other are what the coefficients give."""
        return self._classes if self._states[0].origin.layout.present is None else None

    @cached_property
    def _parts(self) -> list[Marginals]:
        names, size = self.names, self._states[0].theta.size
        return [
            Marginals(state, names[k * size : (k + 1) * size])
            for k, state in enumerate(self._states)
        ]

    @property
    def mean(self) -> Array:
        """The posterior mean."""
        return np.concatenate([part.mean for part in self._parts])

    @property
    def variance(self) -> Array:
        """The posterior variance."""
        return np.concatenate([part.std_error**2 for part in self._parts])

    @property
    def covariance(self) -> Array:
        """The posterior covariance."""
        return np.asarray(block_diag(*(part.covariance for part in self._parts)))

    def sample(self, n: int = 1, random_state: Any = None) -> Array:
        """Draw coefficients. The draws respect the priors' bounds.

        Parameters
        ----------
        n : int, default=1
            The number of draws.
        random_state : int, RandomState, Generator or None, default=None
            The seed.

        Returns
        -------
        ndarray of shape (n, n_coefficients)
            Draws in the order of `names`, with the noise held at its estimate.
        """
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 0:
            raise ValueError(f"n must be a whole number that is not negative; got {n!r}.")
        if not isinstance(random_state, np.random.Generator):
            random_state = check_random_state(random_state)
        return np.hstack([part.raw(part.draws(n, random_state)) for part in self._parts])
