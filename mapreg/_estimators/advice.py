"""What a fit warns of, and what it advises."""

from sklearn.exceptions import ConvergenceWarning

from mapreg._estimators.setup import Setup
from mapreg._fit.dominant_row import DominantRow
from mapreg._fit.result import Fit
from mapreg._fit.smothering import suitable_scale
from mapreg._inputs.alerts import PriorWarning, warn
from mapreg._priors.prior_blocks import PriorBlocks
from mapreg._solvers import Status
from mapreg._terms.columns import listing

INFLATED = (
    "The estimated dispersion is far more than the spread of y accounts for, which widens the "
    "intervals and lets the prior outweigh the data. Some rows have a y far above their fitted "
    "mean. Look for a wild entry in X, such as a code for missing values or a tiny exposure, and "
    "for a missing intercept."
)


def converged(statuses: list[Status], setup: Setup) -> bool:
    """Whether every ascent reached its optimum. It warns of each way in which one did not."""
    if all(status is Status.CONVERGED for status in statuses):
        return True
    cure = "Raise max_iter"
    if setup.spec.settings.solver in ("gradient", "sgd"):
        cure += ", or use solver='natural'"
    labels = setup.outcome.classes is not None
    outcomes = "classes" if labels else "values of y"
    for status, message in {
        Status.OUT_OF_ITERATIONS: "The ascent ran out of iterations before it reached the "
        f"optimum. {cure}. Under a flat prior, separated {outcomes} also do this.",
        Status.STALLED: "The ascent stalled short of the optimum: rounding hides any further "
        "gain. Use a stronger prior, rescale the columns, or drop near-duplicate ones.",
        Status.UNBOUNDED: f"The {outcomes} are separated, wholly or in part, so under a flat "
        "prior no optimum exists and some coefficients grow without end. "
        + f"{setup.likelihood.if_unbounded} {setup.spec.cure_for_separation}".lstrip()
        + " No prior helps if y is all zeros." * (not labels and setup.likelihood.fields is None),
        Status.ROUGH_INTEGRAL: "A random effect's scale is so large that it cannot be integrated "
        f"out accurately, so the estimates are rough. Within most of its levels the {outcomes} "
        "may be all alike. Fit one row for each level, or give its prior a scale.",
        Status.COLLAPSED: "The likelihood's scale collapsed to zero, because the rows, or "
        "most of them, can be fitted exactly. Give it a scale or a dispersion, as in "
        "StudentT(scale=1), Tweedie(dispersion=1), Weibull(scale=1) or Beta(precision=10), or use "
        "a stronger prior.",
    }.items():
        if status in statuses:
            warn(message, ConvergenceWarning)
    return False


def warn_of_unknown_noise(fits: list[Fit], cure: str) -> None:
    if any(fit.dispersion_matters and not fit.chosen.known for fit in fits):
        warn(
            "The noise cannot be estimated, because the fit leaves no degrees of freedom (the "
            f"rows count as {fits[0].mode.regression.data.count:g}), yet the "
            f"coefficients depend on it. {cure}"
        )


def warn_if_prior_dominates(fits: list[Fit], stated: PriorBlocks) -> None:
    if scales := [scale for fit in fits if (scale := suitable_scale(fit, stated))]:
        warn(
            f"prior_scale={fits[0].strength.prior_scale:.3g} is so small that the fit explains "
            "under a tenth of what the data clearly could. A scale is in the coefficients' units, "
            f"and these need about prior_scale={float(f'{max(scales):.2g}'):g}. For a search, take "
            "the grid from mapreg.prior_scale_grid(model, X, y).",
            PriorWarning,
        )


def warn_of_small_groups(names: list[str]) -> None:
    warn(
        f"The groups of {listing(names)} are so far small enough to bias this stream. partial_fit "
        "cannot revisit rows, so it takes each level at its mode instead of integrating it out. "
        "Unless the groups will grow much, use fit on all the rows, which takes Dask too."
    )


def warn_of_dispersion(inflated: bool, row: DominantRow | None) -> None:
    findings = [INFLATED] if inflated else []
    if row:
        findings.append(
            f"One row makes {row.share:.0%} of the estimated dispersion, which sets the width of "
            f"every interval: the row at position {row.position} of this X, counting from 0. Look "
            "there for a wild entry in X or y."
        )
    if findings:
        warn(" ".join([*findings, "If the rows are right, you can give the dispersion."]))
