"""Reasons to distrust a summary. Each names its columns and a cure."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from mapreg._likelihoods import Family
from mapreg._linalg.factors import inverse_root, reciprocal
from mapreg._posterior.marginals import Marginals
from mapreg._priors.prior_blocks import PriorBlock
from mapreg._reports.mixed import level_mask
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array

UNLIKE = 10.0  # a ratio of two columns' standard deviations
CHANCE = 0.02  # that a sound prior is found in conflict with the data, over all its coefficients
MAX_JOINT = 1000  # coefficients that are checked together, at the cost of their eigenvectors
UNSEEN = 1e-7  # the data's precision, over the prior's, under which it is lost in rounding
VANISHED = 1e-4  # the information about a log-variance that has gone to zero
NEGLIGIBLE = 1e-3  # a random effect's variance, over that of its best-known level's own estimate
OVERDISPERSED = 1.25  # the counts' variance over the likelihood's
SIGNIFICANT = 3.5  # standard errors between that ratio and one


class Cavities(NamedTuple):
    """What the data and the other priors say of each coefficient, without its own prior."""

    centre: Array
    width: Array  # a standard deviation, which is infinite if they say nothing
    shift: Array  # how many of those its prior moves it by


def cavities_of(part: Marginals, earlier: Array | None) -> Cavities:
    """Each marginal divided by its prior: the precisions subtract.

    `earlier` has the means and standard deviations of a posterior that served as the prior.
    """
    if earlier is None:
        mean, covariance, precision, *_, pull, _ = part.solution
        widths = covariance.widths
        precision = np.where(part.fixed, 0, precision)
        pull = pull.copy()
    else:
        mean = part.mean
        widths = part.std_error
        precision = reciprocal(earlier[1] ** 2)
        pull = (earlier[0] - mean) * precision
    for block in part.prior_blocks.items:
        if (variances := block.prior._joint_variances(block.kept)) is not None:
            places = part.layout.places(block.columns).reshape(-1, len(variances) or 1)
            precision[places] = 1 / variances
            pull[places] = (part.penalty.mean - mean)[places] / variances
    remainder = reciprocal(widths**2) - precision
    width = np.where((remainder > UNSEEN * precision) & ~part.fixed, inverse_root(remainder), 0)
    return Cavities(mean - pull * width**2, np.where(width, width, np.inf), abs(pull) * width)


def conflicts(part: Marginals, cavities: Cavities, earlier: Array | None) -> Iterator[str]:
    """A prior predictive check of each coefficient (Box 1980) that its own prior moves much.

    A random effect's prior was fitted to its levels, and their cavities are far from normal.
    """
    shift = np.where(level_mask(part), 0, cavities.shift)
    count = int(np.count_nonzero(shift)) or 1
    quantile = -ndtri(CHANCE / count / 2)  # with Bonferroni's correction
    suspects = shift > 1
    if earlier is None:
        ends = part.prior_interval(1 - CHANCE / count, suspects)
        centre = np.where(part.penalty.flat, cavities.centre, part.penalty.mean).clip(*ends)
    else:
        centre = earlier[0]
        ends = centre + np.outer([-quantile, quantile], earlier[1])
    gap = cavities.centre - centre
    reach = np.where(gap > 0, ends[1] - centre, centre - ends[0])
    excess = np.where(suspects, abs(gap) / np.hypot(quantile * cavities.width, reach), 0)
    if len(places := np.argsort(-excess)[: np.count_nonzero(excess > 1)]):
        worst = places[0]
        yield (
            f"The data conflicts with the prior of {listing(part.names[j] for j in places)}. "
            f"The data and the other priors put {part.names[worst]!r} near "
            f"{cavities.centre[worst]:.3g}, with a standard error of {cavities.width[worst]:.2g}. "
            "Check the prior's sign and units, then widen it or drop its bound, or give it heavy "
            "tails with priors.StudentT."
        )


def joint_conflicts(part: Marginals, columns: Columns) -> Iterator[str]:
    """A prior predictive check of each joint Gaussian prior as a whole."""
    if (coupling := part.penalty.coupling) is None:
        return
    for block in (block for block in part.prior_blocks.items if block.grouping is None):
        terms = np.flatnonzero(abs(coupling.rows[:, part.layout.places(block.columns)]).sum(1))
        if 0 < len(terms) <= MAX_JOINT:
            rows = coupling.rows[terms].toarray() * np.sqrt(coupling.weights[terms])[:, None]
            root = part.anchored.covariance.whitened(rows)
            if _surprising(rows @ (part.solution.mean - part.penalty.mean), root @ root.T):
                yield (
                    "The data conflicts with the joint prior of "
                    f"{listing(inputs_of(columns, block.columns))}, which ties those coefficients "
                    "too closely. Widen it, or weaken its correlations."
                )


def earlier_conflict(part: Marginals, mean: Array, covariance: Array) -> Iterator[str]:
    """A prior predictive check of a posterior with these moments, which served as the prior."""
    units = inverse_root(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance * units * units[:, None])
    rows = (vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])).T * units
    if _surprising(rows @ (part.mean - mean), rows @ part.covariance @ rows.T):
        yield (
            "The data conflicts with the posterior that serves as the prior, in a combination of "
            "the coefficients. The source may have changed: fit these rows alone, and compare."
        )


def _surprising(mean: Array, covariance: Array) -> bool:
    """Whether a posterior N(mean, C) is too far from its standard normal prior.

    Under that prior the posterior mean is N(0, I - C), so mean' (I - C)^-1 mean is chi-squared.
    """
    shares, vectors = np.linalg.eigh(covariance)
    seen = shares < 1 - 1e-6
    squares = (mean @ vectors[:, seen]) ** 2 / (1 - shares[seen])
    return bool(squares @ shares[seen] > 1 and squares.sum() > chdtri(len(squares), CHANCE / 2))


def rare_skews(part: Marginals) -> Array:
    """For each indicator column, a bound on the skewness that the rows on one side give it.

    Under a logit or a log link their third derivative is at most their information.
    """
    if not part.state.column_moments:
        return np.zeros(len(part.origin.shift))
    mean, variance = part.state.column_moments
    information = part.origin.raw_diagonal(part.information) / part.state.dispersion
    if first := int(part.origin.intercept):
        information = np.minimum(information[:, 1:], information[:, :1] - information[:, 1:])
    precision = np.where(part.fixed, np.inf, part.solution.precision)
    prior = part.layout.table(precision, fill=np.inf)[:, first:]
    skews = information.clip(0) * inverse_root(information + prior) ** 3
    return np.where(_is_indicator(mean, variance) & (variance > 0), skews.max(axis=0), 0)


def _is_indicator(mean: Array, variance: Array) -> Array:
    """Whether each column has the moments of one that holds only 0 and 1."""
    return np.asarray(np.isclose(variance, mean * (1 - mean), 1e-6, 0))


def unlike_units(
    part: Marginals, cavities: Cavities, columns: Columns, searched: bool
) -> Iterator[str]:
    """Find one scale that shrinks the columns of small spread hard, and hardly the others.

    If the user gave that scale, and no search did, the data must also speak against it.
    """
    if not part.state.column_moments:
        return
    mean, variance = part.state.column_moments
    # Indicators have like units, however rare they are.
    units = np.where(_is_indicator(mean, variance), 0.5, np.sqrt(variance))
    units[variance == 0] = np.nan
    shares = np.where(part.fixed, 0, part.solution.precision) * part.solution.covariance.widths**2
    layout = part.layout
    n_scores = layout.mask.sum(axis=0)  # that have each column
    shares = layout.table(shares).sum(axis=0) / np.maximum(n_scores, 1)
    learned = [k for members in (part.state.learned or [[]])[0] for k in members]
    sharing: dict[float, list[int]] = {}
    for k, block in enumerate(part.prior_blocks.items):
        scale = block.prior._separable_scale(block.values("scale"))
        if not (block.prior.autoscale or np.ndim(scale)) and block.grouping is None:
            sharing.setdefault(float(scale), []).append(k)
    for scale, members in sharing.items():
        covered = np.concatenate([part.prior_blocks.items[k].columns for k in members])
        if scale == np.inf or not len(covered := covered[units[covered] > 0]):
            continue
        widest = covered[units[covered].argmax()]
        held = shares[covered + layout.intercept] > 0.5
        narrow = covered[held & (UNLIKE * units[covered] < units[widest])]
        places = layout.places(narrow)
        spread = np.hypot(cavities.width[places], scale)
        gaps = (cavities.centre - part.penalty.mean)[places] / spread
        chosen = searched or members[0] in learned
        if len(narrow) and (chosen or gaps @ gaps > chdtri(len(gaps), CHANCE)):
            yield (
                f"One prior scale covers columns in unlike units, so the prior, and not the data, "
                f"decides {listing(inputs_of(columns, narrow))}, whose spread is under a tenth of "
                f"that of {inputs_of(columns, [widest])[0]!r}. Standardise the columns, or give "
                "the prior autoscale=True."
            )


def inputs_of(columns: Columns, coefficients: Array | list[int]) -> list[str]:
    return [columns.name(j) for j in np.unique(columns.inputs[coefficients])]


def vanished_scales(part: Marginals, columns: Columns) -> Iterator[str]:
    blocks = part.prior_blocks.items
    at_zero = [k for k in part.prior_blocks.random_effects if _is_negligible(part, blocks[k])]
    for k in at_zero:
        yield (
            f"The scale learned for {listing(inputs_of(columns, blocks[k].columns))} is at zero: "
            "its levels differ no more than chance would make them. The other estimates are those "
            "of the model without it, and the levels' own intervals are too narrow."
        )
    if not part.state.learned:
        return
    sharing, _, information, _, covariances = part.state.learned
    for block in (blocks[each.block] for each in covariances or [] if each.singular):
        yield (
            f"The covariance learned for {listing(inputs_of(columns, block.columns))} is singular: "
            "a correlation is 1 or -1, or a variance is zero. The levels vary in fewer ways than "
            "the formula allows, as far as the data shows, and their own intervals are too narrow."
        )
    for members, curvature in zip(sharing, information.diagonal(), strict=False):
        coefficients = np.concatenate([part.prior_blocks.items[k].columns for k in members])
        if members[0] in at_zero or not (abs(curvature) < VANISHED and len(coefficients)):
            continue
        subject = f"The scale learned for {listing(inputs_of(columns, coefficients))}"
        # At zero, the priors would hold these columns fast even if no others were there.
        mean, variance = part.state.column_moments or np.zeros((2, columns.width))
        scales = np.concatenate(
            [part.prior_blocks.scales(part.prior_blocks.items[k]) for k in members]
        )
        spread = np.where(variance > 1e-12 * mean**2, variance, mean**2)[coefficients] * scales**2
        if spread.max() * part.state.goodness["n_rows"] < 0.01 * part.state.dispersion:
            yield (
                f"{subject} is at zero, so those intervals are far too narrow, and the others "
                "ignore any such effect. Give that prior a plausible scale, or drop those columns."
            )
        else:
            yield (
                f"{subject} is arbitrary, because the data says nothing of it: those columns may "
                "be constant, or repeat ones with a flat prior. Drop them, or give the scale."
            )


def _is_negligible(part: Marginals, block: PriorBlock) -> bool:
    """Whether a random effect holds all of its levels at their prior's mean."""
    if len(block.by_effect) > 1:  # its own note tells of that
        return False
    information = part.origin.raw_diagonal(part.information)[:, int(part.origin.intercept) :]
    ratios = information[:, block.columns] * part.prior_blocks.scales(block) ** 2
    return len(block.columns) > 1 and bool(ratios.max() < NEGLIGIBLE * part.state.dispersion)


def overdispersion(part: Marginals, likelihood: Family, spent: float) -> Iterator[str]:
    goodness = part.state.goodness
    as_copies = "averaged_rows" in goodness and likelihood.support == "counts"
    if as_copies and goodness["estimated"]:
        yield (
            "y holds rates, but the dispersion or shape was estimated as if each weight counted "
            "copies of its row, so the intervals are too narrow. Use weight_type='precision'."
        )
    if goodness.get("pearson_rows", 0) < spent + 1:
        return
    left = 1 - spent / goodness["pearson_rows"]
    expected = goodness["pearson_mean"] * left
    error = (goodness["pearson_variance"] * left) ** 0.5
    found = goodness["pearson"]
    if found > max(OVERDISPERSED * expected, expected + SIGNIFICANT * error):
        cure = ""
        if likelihood.support == "counts":
            cure = "'negative_binomial' or Poisson(dispersion=None)"
            cure += " with weight_type='precision'" * as_copies + ", or "
        yield (
            f"The counts in y are overdispersed: they vary {found / expected:.3g} times as much as "
            f"the likelihood allows, so every interval is too narrow. Use {cure}"
            "summary(X, y, method='sandwich')."
        )
