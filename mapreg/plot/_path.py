"""The coefficients and the scores of a cross-validated model along its grid."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from mapreg._inputs.parameters import checked_output
from mapreg._typing import Array
from mapreg.plot._axes import axes, labels, legend_beside, room_for
from mapreg.plot._units import PER_DEVIATION, deviations

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NAMED = 10  # as many lines as the default colours tell apart


def path(
    model: Any, *, output: int | None = None, standardize: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """Draw each coefficient against the strength of the prior, and mark the selected value.

    Parameters
    ----------
    model : MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV
        A fitted model, or a Pipeline that ends in one.
    output : int, optional
        The row of `coef_` to draw, if there are several targets or classes.
    standardize : bool, default=False
        Whether to draw and rank the effect of one standard deviation of each column.
    ax : matplotlib Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib Axes
        The ten largest coefficients at that value have colours and names; the rest are grey.
    """
    model, grid, name = _grid_of(model)
    coefs = model.coef_path_.reshape(len(grid), -1, model.coef_path_.shape[-1])
    coefs = coefs[:, checked_output(output, coefs.shape[1])]
    coefs = coefs * deviations(model) if standardize else coefs
    order = np.lexsort([-abs(coefs).max(axis=0), -abs(coefs[model.best_index_])])
    names = labels(model.coef_names_[order[:NAMED]])
    rest = coefs[:, order[NAMED:]]
    ax = axes(ax, 6.6 + max(room_for(names), 1.6))
    ax.plot(grid, rest[:, rest.any(axis=0)], color="0.8", linewidth=0.7)
    named = zip(order, names, strict=False)
    lines = [ax.plot(grid, coefs[:, column], label=name)[0] for column, name in named]
    _finish(ax, grid, model.best_index_, name, "coefficient" + PER_DEVIATION * standardize)
    # Under the weakest priors the unnamed lines can run so far that they would flatten the rest.
    if abs(coefs).max() > 2 * (reach := abs(coefs[:, order[:NAMED]]).max()) > 0:
        ax.set_ylim(*np.clip(ax.get_ylim(), -1.5 * reach, 1.5 * reach))
    lines.append(ax.lines[-1])
    legend_beside(ax, lines, [str(line.get_label()) for line in lines])
    return ax


def validation_curve(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the mean held-out score against the strength of the prior, and mark the selected value.

    Parameters
    ----------
    model : MAPLinearRegressionCV, MAPLogisticRegressionCV or MAPRegressionCV
        A fitted model, or a Pipeline that ends in one.
    ax : matplotlib Axes, optional
        Where to draw. By default, on a new figure.

    Returns
    -------
    matplotlib Axes
        The band is one standard error on each side.
    """
    model, grid, name = _grid_of(model)
    means = np.ma.masked_invalid(model.cv_scores_).mean(axis=0).filled(np.nan)
    errors = model.cv_std_errors_
    ax = axes(ax)
    (line,) = ax.plot(grid, means, label=model.cv_method_.replace("splitter", "mean over folds"))
    ax.fill_between(grid, means - errors, means + errors, color=line.get_color(), alpha=0.2, lw=0)
    # A prior that is far too weak can score so badly that it would flatten the rest.
    best = np.nanmax(means)
    reach = max(best - means[0], 4 * np.nan_to_num(errors[model.best_index_]))
    if np.nanmin(means) < best - 3 * reach < best:
        ax.set_ylim(best - 3 * reach, best + reach / 2)
    scoring = model.scoring or model._default_scoring or "minus the mean deviance"
    _finish(ax, grid, model.best_index_, name, scoring if isinstance(scoring, str) else "score")
    ax.legend(frameon=False)
    return ax


def _grid_of(model: Any) -> tuple[Any, Array, str]:
    """Return the cross-validated model, its grid, and the name of the grid's parameter."""
    while isinstance(model, Pipeline):
        model = model[-1]
    check_is_fitted(model)
    if not hasattr(model, "coef_path_"):
        raise ValueError(
            f"{type(model).__name__} has no path to plot. Fit a MAPLinearRegressionCV, a "
            "MAPLogisticRegressionCV or a MAPRegressionCV."
        )
    if hasattr(model, "alphas_"):
        return model, model.alphas_, "alpha"
    return model, model.prior_scales_, "prior_scale"


def _finish(ax: "Axes", grid: Array, best: int, name: str, quantity: str) -> None:
    ax.axvline(grid[best], color="0.3", linestyle="--", label=f"{name} = {grid[best]:.3g}")
    if grid.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=grid[grid > 0].min(initial=1))
    ax.set(xlabel=name, ylabel=quantity)
