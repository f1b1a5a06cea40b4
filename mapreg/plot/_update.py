"""A conjugate prior beside its posterior."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mapreg._typing import Array
from mapreg.conjugate import Beta, Dirichlet, Gamma, InverseGamma, Normal
from mapreg.plot._axes import axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Conjugate: TypeAlias = Beta | Dirichlet | Gamma | InverseGamma | Normal

QUANTITIES = {
    Beta: "probability",
    Dirichlet: "share",
    Gamma: "rate",
    InverseGamma: "variance",
    Normal: "mean",
}
LOG_CEILING = 200  # keeps a pole finite, with room for matplotlib's arithmetic
MOST_CURVES = 10  # matplotlib's colours repeat after this many


def update(prior: Conjugate, posterior: Conjugate, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the densities of a prior and its posterior.

    Parameters
    ----------
    prior, posterior : distributions from `mapreg.conjugate`
        Two of one family. Each group, or each category of a Dirichlet, gets a curve, up to ten.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The Axes drawn on.
    """
    quantity = QUANTITIES.get(type(prior))
    if quantity is None or type(posterior) is not type(prior):
        raise ValueError(
            "prior and posterior must be of one family from mapreg.conjugate; got "
            f"{type(prior).__name__} and {type(posterior).__name__}."
        )
    if isinstance(prior, Dirichlet) and isinstance(posterior, Dirichlet):
        # A single concentration learns from the posterior how many categories it covers.
        prior = prior.update(np.zeros(posterior.mean.shape[-1]))
    before = prior._marginal()
    after = posterior._marginal()
    n_curves = max(np.size(prior.mean), np.size(posterior.mean))
    if n_curves > MOST_CURVES:
        raise ValueError(
            f"Cannot tell {n_curves} curves apart. Update with at most {MOST_CURVES} groups."
        )

    x = _grid(before, after)
    priors = _densities(before, x)
    posteriors = _densities(after, x)
    ax = axes(ax)
    if (priors == priors[0]).all():
        ax.plot(x, priors[0], "--", color="0.4", label="prior")
    else:
        for k, density in enumerate(priors):
            ax.plot(x, density, "--", color=f"C{k}", label=f"prior {k}")
    for k, density in enumerate(posteriors):
        label = "posterior" if len(posteriors) == 1 else f"posterior {k}"
        ax.plot(x, density, color=f"C{k}", label=label)
        ax.fill_between(x, density, color=f"C{k}", alpha=0.15, linewidth=0)
    # A vague prior can have a pole, which must not flatten the posterior.
    top = 1.1 * np.clip(_height(before), _height(after), 1.5 * _height(after))
    ax.set(xlabel=quantity, ylabel="density", xlim=(x[0], x[-1]), ylim=(0, top))
    ax.legend(frameon=False)
    return ax


def _column(distribution: Any, values: Array) -> Array:
    """Give `values` an axis of their own, ahead of the groups'."""
    return values.reshape(-1, *[1] * np.ndim(distribution.support()[0]))


def _quantiles(distribution: Any, levels: Array) -> Array:
    """Return quantiles with the levels on the first axis and the groups after it."""
    with np.errstate(divide="ignore", over="ignore"):  # a vague prior's can be infinite
        return np.asarray(distribution.ppf(_column(distribution, levels)))


def _grid(before: Any, after: Any) -> Array:
    """Cover the posterior, and as much of the prior as leaves the posterior visible."""
    levels = np.linspace(0.001, 0.999, 200)
    wide = _quantiles(before, levels)
    narrow = _quantiles(after, levels)
    points = np.concatenate([wide.ravel(), narrow.ravel()])
    quartiles = _quantiles(after, np.array([0.25, 0.75]))
    low = points.min()
    high = points.max()
    width = np.ptp(quartiles)
    if high - low > 100 * width:  # a vague prior, or an inverse gamma's tail
        low = max(low, quartiles.min() - 10 * width)
        high = min(high, quartiles.max() + 10 * width)
    # The quantiles resolve a peak that even spacing would step over.
    return np.union1d(np.linspace(low, high, 400), points[(points > low) & (points < high)])


def _densities(distribution: Any, x: Array) -> Array:
    """Return one row of densities for each group."""
    log_density = distribution.logpdf(_column(distribution, x))
    return np.asarray(np.exp(log_density.clip(max=LOG_CEILING))).reshape(len(x), -1).T


def _height(distribution: Any) -> float:
    """Return the greatest density away from the ends, where it may be unbounded."""
    log_density = distribution.logpdf(_quantiles(distribution, np.linspace(0.1, 0.9, 33)))
    return float(np.exp(min(np.nanmax(log_density), LOG_CEILING)))
