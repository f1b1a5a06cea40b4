"""Priors for counted data: a proportion, a rate, and the shares of several categories."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from mapreg._typing import Array
from mapreg.conjugate._base import Distribution, Value, unwrap
from mapreg.conjugate._checks import broadcast, non_negative, positive, require
from mapreg.conjugate._evidence import best_beta, best_gamma
from mapreg.conjugate._labels import by_label


class Beta(Distribution):
    """A belief about a probability of success.

    It is conjugate to Bernoulli, binomial, geometric and negative binomial data.

    Parameters
    ----------
    a, b : float or array-like
        Positive. The density is proportional to ``p**(a - 1) * (1 - p)**(b - 1)``, so
        ``Beta(1, 1)`` is flat.

    Examples
    --------
    >>> Beta(3, 8).update(successes=58, failures=42)
    Beta(a=61.0, b=50.0)
    """

    a: Value
    b: Value

    @by_label
    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        super().__init__(a=positive("a", a), b=positive("b", b))

    @classmethod
    @by_label
    def from_groups(cls, successes: ArrayLike, failures: ArrayLike) -> Self:
        """Learn the prior that many groups share, by maximum marginal likelihood.

        Parameters
        ----------
        successes, failures : array-like
            The counts of each group. A group with no trials has no effect.

        Returns
        -------
        Beta
            One prior; update it with the same counts for each group's posterior. ``a + b`` is
            at most the total number of trials, which it reaches when the groups differ no more
            than chance explains. With no success at all, or no failure, a half is added to both.
        """
        successes, failures = broadcast(
            successes=non_negative("successes", successes),
            failures=non_negative("failures", failures),
        )
        if not (successes + failures).any():
            raise ValueError("No group has any trials, so there is nothing to learn a prior from.")
        return cls(*best_beta(successes.ravel(), failures.ravel()))

    @by_label
    def update(self, *, successes: ArrayLike, failures: ArrayLike) -> Self:
        """Return the posterior after some trials.

        Parameters
        ----------
        successes, failures : float or array-like
            How many trials ended each way. Each entry of an array is a separate group.

        Returns
        -------
        Beta
            The posterior.
        """
        a, successes, failures = broadcast(
            prior=self.a,
            successes=non_negative("successes", successes),
            failures=non_negative("failures", failures),
        )
        return type(self)(a + successes, self.b + failures)

    @property
    def mode(self) -> Value:
        """The MAP estimate, which may be 0 or 1; a ValueError if it is not unique."""
        return unwrap(_simplex_mode(np.stack([self.a, self.b], axis=-1))[..., 0])

    @property
    def mean(self) -> Value:
        """The expected value, which is the chance that the next trial succeeds."""
        return self.a / (self.a + self.b)

    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen `scipy.stats.beta`."""
        return stats.beta(self.a, self.b)


class Gamma(Distribution):
    """A belief about a rate of events.

    It is conjugate to Poisson counts and exponential waiting times.

    Parameters
    ----------
    shape, rate : float or array-like
        Positive. The density is proportional to ``x**(shape - 1) * exp(-rate * x)``. Note
        that scipy and numpy take a scale, ``1 / rate``, instead.

    Examples
    --------
    >>> Gamma(shape=10, rate=5).update(events=11, exposure=2)
    Gamma(shape=21.0, rate=7.0)
    """

    shape: Value
    rate: Value

    @by_label
    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        super().__init__(shape=positive("shape", shape), rate=positive("rate", rate))

    @classmethod
    @by_label
    def from_groups(cls, events: ArrayLike, exposure: ArrayLike) -> Self:
        """Learn the prior that many groups share, by maximum marginal likelihood.

        Parameters
        ----------
        events, exposure : array-like
            The count and the exposure of each group. A group with no exposure has no effect.

        Returns
        -------
        Gamma
            One prior; update it with the same data for each group's posterior. ``shape`` is at
            most the total number of events, which it reaches when the groups differ no more
            than chance explains. With no event at all, it is a half.
        """
        events, exposure = _check_events(events, exposure)
        observed = exposure > 0
        if not observed.any():
            raise ValueError("No group has exposure, so there is nothing to learn a prior from.")
        return cls(*best_gamma(events[observed], exposure[observed]))

    @by_label
    def update(self, *, events: ArrayLike, exposure: ArrayLike) -> Self:
        """Return the posterior after watching for events.

        Parameters
        ----------
        events : float or array-like
            How many events happened. Each entry of an array is a separate group.
        exposure : float or array-like
            The time, distance or population watched; for waiting times, their sum.

        Returns
        -------
        Gamma
            The posterior.
        """
        events, exposure = _check_events(events, exposure)
        shape, events = broadcast(prior=self.shape, events=events)
        return type(self)(shape + events, self.rate + exposure)

    @property
    def mode(self) -> Value:
        """The MAP estimate, ``(shape - 1) / rate``, or 0 when the shape is under 1."""
        return unwrap(np.maximum(self.shape - 1, 0) / self.rate)

    @property
    def mean(self) -> Value:
        """The expected value, ``shape / rate``."""
        return self.shape / self.rate

    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen `scipy.stats.gamma`."""
        return stats.gamma(self.shape, scale=1 / self.rate)


class Dirichlet(Distribution):
    """A belief about the shares of several categories.

    It is conjugate to categorical and multinomial data. ``interval`` gives each share its own.

    Parameters
    ----------
    concentration : array-like of shape (..., n_categories)
        Positive. All ones is flat; all twos makes the mode add-one smoothing. A single number
        applies to every category, and the first update then sets how many there are.

    Examples
    --------
    >>> Dirichlet(2).update([3, 2, 0, 3, 1, 3]).mode * 18
    array([4., 3., 1., 4., 2., 4.])
    """

    concentration: Value

    @by_label
    def __init__(self, concentration: ArrayLike) -> None:
        concentration = positive("concentration", concentration)
        if concentration.ndim:
            _check_categories("concentration", concentration)
        super().__init__(concentration=concentration)

    @by_label
    def update(self, counts: ArrayLike) -> Self:
        """Return the posterior after counting each category.

        Parameters
        ----------
        counts : array-like of shape (..., n_categories)
            How often each category occurred. Leading axes are separate groups.

        Returns
        -------
        Dirichlet
            The posterior.
        """
        counts = non_negative("counts", counts)
        _check_categories("counts", counts)
        concentration, counts = broadcast(prior=self.concentration, counts=counts)
        return type(self)(concentration + counts)

    @property
    def mode(self) -> Array:
        """The MAP estimate, in which a share may be 0; a ValueError if it is not unique."""
        return _simplex_mode(self._by_category())

    @property
    def mean(self) -> Array:
        """The expected shares, which are the chances of each category on the next draw."""
        return _shares(self._by_category())

    def to_scipy(self) -> Any:
        """Return the same distribution as a frozen `scipy.stats.dirichlet`; one group only."""
        concentration = self._by_category()
        if concentration.ndim > 1:
            raise ValueError(
                "scipy's Dirichlet holds one group. Pick one: Dirichlet(d.concentration[i])."
            )
        return stats.dirichlet(concentration)

    def _marginal(self) -> Any:
        concentration = self._by_category()
        return stats.beta(concentration, concentration.sum(axis=-1, keepdims=True) - concentration)

    def _by_category(self) -> Array:
        if np.ndim(self.concentration) == 0:
            raise ValueError(
                "The number of categories is not known yet. Update with counts, or give one "
                "concentration for each category."
            )
        return np.asarray(self.concentration)


def _simplex_mode(concentration: Array) -> Array:
    excess = np.maximum(concentration - 1, 0)
    has_excess = excess.any(axis=-1)
    # Categories under 1 push their shares to zero, so a lone category at exactly 1 takes all.
    neutral = concentration == 1
    require(
        has_excess | (neutral.sum(axis=-1) == 1),
        "The mode is not unique{at}: with no parameter above 1 the density is flat or has "
        "several peaks. Use the mean, add data, or choose a prior with parameters above 1.",
    )
    return _shares(np.where(has_excess[..., None], excess, neutral))


def _shares(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _check_categories(name: str, array: Array) -> None:
    if array.ndim == 0 or array.shape[-1] < 2:
        raise ValueError(
            f"{name} needs two or more categories on its last axis; got shape {array.shape}."
        )


def _check_events(events: ArrayLike, exposure: ArrayLike) -> tuple[Array, Array]:
    events, exposure = broadcast(
        events=non_negative("events", events), exposure=non_negative("exposure", exposure)
    )
    require((exposure > 0) | (events == 0), "There are events but no exposure{at}.")
    return events, exposure
