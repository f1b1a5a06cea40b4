"""A summary, put together from a posterior and what the user asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import stdtrit

from mapreg._likelihoods import Family
from mapreg._objective.data import Data
from mapreg._objective.log_likelihood import LogLikelihood
from mapreg._posterior.marginals import Marginals
from mapreg._posterior.public import Posterior
from mapreg._posterior.row_sites import RowSites, within_reach
from mapreg._posterior.training import Training, reproduces
from mapreg._reports import mixed, notes
from mapreg._reports.contrasts import Combinations, Derived, against, contrast_weights
from mapreg._reports.hypotheses import Structure
from mapreg._reports.intervals import SummaryRows, method_of, posterior_rows
from mapreg._reports.profile import Profile
from mapreg._reports.sandwich import Sandwich
from mapreg._reports.smooths import smooth_terms
from mapreg._reports.statistics import statistics_of
from mapreg._reports.summary import Summary
from mapreg._reports.term_tests import Test, joint_tests
from mapreg._terms.columns import Columns, listing
from mapreg._typing import Array

# Thresholds on the mean posterior variance of a row's score.
SKEWED = 0.25  # past which expectation propagation runs over the rows, if they are at hand
ROUGH = 1.25  # past which the Laplace approximation gets a note
# Thresholds on the skewness that few rows, or one-sided ones, give an indicator's coefficient.
RARE = 0.75  # as SKEWED
VERY_RARE = 1.5  # as ROUGH
FEW_CLUSTERS = 20


class ReportedModel(NamedTuple):
    """What a report needs of an estimator."""

    posterior: Posterior
    likelihood: Family
    columns: Columns
    earlier: Posterior | None  # that served as the prior
    searched: bool  # whether cross-validation chose the scale
    reweighted: bool  # whether the classes had weights


class GivenRows(NamedTuple):
    """The rows that came with the request."""

    X: Any
    data: Data
    groups: Array | None
    copies: Array  # the observations that each row repeats


Reader: TypeAlias = Callable[[], GivenRows]


def report(
    model: ReportedModel,
    read: Reader | None,
    method: str,
    level: float,
    contrasts: Any,
    reference: Any,
) -> Summary:
    """`contrasts` are None for the coefficients, the user's argument, or `Derived` quantities."""
    posterior = model.posterior
    estimates = np.concatenate([state.estimates for state in posterior._states])
    names, weights, reference = against(posterior, reference)
    if derived := contrasts if isinstance(contrasts, Derived) else None:
        names, weights = derived.names, derived.gradients
    elif contrasts is not None:
        names, combined = contrast_weights(contrasts, names)
        weights = sparse.csr_array(combined @ weights)
    values = derived.values if derived else weights @ estimates
    constants = values - weights @ estimates
    constants[abs(constants) < 1e-11 * (abs(weights) @ abs(estimates))] = 0  # as if it were linear
    deviations = derived.deviations if derived else np.zeros(len(names))
    size = posterior._parts[0].fixed.size
    by_target = [weights[:, k * size : (k + 1) * size] for k in range(len(posterior._parts))]
    involved = np.array([abs(each) @ np.ones(size) > 0 for each in by_target])
    involved[0] |= bool(derived) & ~involved.any(axis=0)
    if (faulty := involved.sum(axis=0) != 1).any():
        raise ValueError(
            f"The contrast {names[faulty.argmax()]!r} must have a weight that is not zero, and "
            "stay within one target, because the targets are fitted apart."
        )
    targets = [_Target(model, k, read, method) for k in range(len(by_target))]
    table = np.empty((len(SummaryRows._fields), len(names)))
    for target, each, mask in zip(targets, by_target, involved, strict=True):
        if len(rows := np.flatnonzero(mask)):
            combinations = Combinations.of(
                target.part, each[rows], constants[rows], deviations[rows]
            )
            if derived:
                first = targets.index(target) * size
                combinations = combinations._replace(
                    sampled=derived.sampled[rows][:, first : first + size]
                )
            table[:, rows] = target.rows(combinations, level)
    errors, lower, upper, p_value, df = table
    by_name = [target.statistics for target in targets]
    statistics = {
        name: np.array([each[name] for each in by_name]) if len(by_name) > 1 else value
        for name, value in by_name[0].items()
        if all(name in each for each in by_name)
    }
    of_terms: dict[str, Any] = defaultdict(list, terms={})
    for k, target in enumerate([] if derived else targets):
        prefix = f"y{k}: " * (len(targets) > 1)
        shown = by_target[k] if contrasts is None else None
        for name, found in target.described_terms(prefix, shown, errors).items():
            of_terms[name] += found
        if shown is not None:
            structure = Structure(target.part, model.columns)
            tests, joint = target.tests(structure, shown, SummaryRows(*table))
            of_terms["terms"] |= {prefix + name: test for name, test in tests.items()}
            of_terms["joint_terms"] += [prefix + name for name in joint]
            p_value[mixed.rows_of(target.part, structure.undetermined(), shown)] = np.nan
    return Summary(
        names=names,
        estimate=values,
        std_error=errors,
        lower=lower,
        upper=upper,
        level=level,
        method="; ".join(dict.fromkeys(target.description for target in targets)),
        odds_ratios=False,
        exponentiated=False,
        classes=None if posterior._rivals is None else [str(each) for each in posterior._rivals],
        p_value=p_value,
        df=df,
        statistics={} if derived else statistics,
        notes=list(dict.fromkeys(note for target in targets for note in target.notes())),
        reference=reference,
        by_f=not targets[0].part.separated and targets[0].part.df < np.inf,
        **of_terms,
    )


class _Target:
    """The part of a report that is about one target, or about a classifier."""

    def __init__(self, model: ReportedModel, k: int, read: Reader | None, method: str) -> None:
        self.model = model
        self.method = method
        self.part = model.posterior._parts[k]
        self.sandwich = None
        if not (method == "profile" and self.part.separated):
            self.part.solution  # noqa: B018  (it raises if there is no posterior)
        self.statistics = statistics_of(self.part, model.likelihood)
        if self.part.prior_blocks.random_effects:
            self.statistics = mixed.mixed_statistics(self.statistics, self.part, model.likelihood)
        self.n_rows = self.statistics.get("n_rows", 0)
        if read is None:
            return
        if method != "auto":
            given = read()
            self.X = given.X
            self.log_likelihood = self._checked(given.data.log_likelihoods[k])
        if method == "sandwich":
            training = Training(self.part.state, given.X, self.log_likelihood)
            self.sandwich = Sandwich(self.part, training, given.groups, given.copies)
        if method == "auto" and (self._score_variance() > SKEWED or self._rare(RARE).size):
            with suppress(ValueError):  # other rows leave the table as it is without any
                given = read()
                rows = self._checked(given.data.log_likelihoods[k])
                self.n_rows = len(given.copies)
                if self._suits_sites():
                    sites = RowSites(self.part, Training(self.part.state, given.X, rows))
                    self.part = Marginals(self.part.state, self.part.names, sites)

    def _checked(self, log_likelihood: LogLikelihood) -> LogLikelihood:
        if reproduces(self.part.state, log_likelihood):
            return log_likelihood
        raise ValueError(
            f"method={self.method!r} needs exactly the X, y and sample_weight that the model was "
            "fitted on, and these give another likelihood. It cannot serve a model that has "
            "also learned from other rows, by partial_fit or a posterior as its prior."
        )

    @property
    def _may_skew(self) -> bool:
        if self.part.prior_blocks.random_effects:  # the fit has integrated the levels out
            return False
        likelihood = self.model.likelihood
        curved = (
            likelihood.self_concordant and likelihood.sum_over_rows and not likelihood.quadratic
        )
        return curved and self.part.df == np.inf and not self.part.state.diagonal

    def _rare(self, threshold: float) -> Array:
        """The indicator columns whose own posterior is more skewed than this."""
        return np.flatnonzero(self._may_skew and notes.rare_skews(self.part) > threshold)

    def _score_variance(self) -> float:
        """The posterior variance of a row's score, averaged by the rows' information.

        The curvature of a logit or log link changes over a score of about one.
        """
        part = self.part
        if not self._may_skew:
            return 0.0
        if part.origin.intercept:
            information = part.layout.table(part.information.diagonal)[:, 0].sum()
        else:  # under a logit link, the information is about a fifth of the deviance
            information = part.state.misfit / 5 if self.model.likelihood.link == "logit" else np.inf
        spent = self.statistics["effective_df"] * part.state.dispersion
        return float(spent / max(information, 1e-300))

    def _suits_sites(self) -> bool:
        """Whether to propagate over the rows. Under flat priors the table stays classical."""
        return not self.part.penalty.flat.all() and within_reach(self.part, self.n_rows)

    def rows(self, combinations: Combinations, level: float) -> SummaryRows:
        if self.method == "profile":
            return Profile(self.part, self.X, self.log_likelihood, combinations).table(level)
        return posterior_rows(self.part, combinations, level, self.sandwich)

    def described_terms(self, prefix: str, shown: Any, errors: Array) -> dict[str, list[Any]]:
        """`Summary`'s fields on special terms. `shown` gives the rows, or None for contrasts."""
        part, columns = self.part, self.model.columns
        offsets = mixed.rows_of(part, columns.coefficients(columns.with_role("offset")), shown)
        is_mixed = bool(part.prior_blocks.random_effects)
        return {
            "smooth_terms": list(smooth_terms(part, columns, prefix, shown)),
            "offset_rows": offsets[errors[offsets] == 0].tolist(),
            "random_terms": list(mixed.random_terms(part, columns, prefix, shown)),
            "priors": list(mixed.prior_names(part, columns, prefix)) if is_mixed else [],
        }

    def tests(
        self, structure: Structure, shown: Any, table: SummaryRows
    ) -> tuple[dict[str, Test], list[str]]:
        """Each term's test, and the labels of those of several coefficients.

        A term of one coefficient has the p-value of its row.
        """
        part = self.part
        hypotheses = list(structure.hypotheses())
        several = [each for each in hypotheses if len(each.places) > 1]
        drop = self._drop if self.method == "profile" else None
        joint = joint_tests(part, several, self.sandwich, drop)
        places = np.array([h.places[0] for h in hypotheses if h.label not in joint], dtype=int)
        rows = sparse.csc_array(shown[:, places]).indices
        p_values = table.p_value[rows]
        with np.errstate(divide="ignore", invalid="ignore"):
            if drop:  # the statistic that has that p-value
                roots = stdtrit(table.df[rows].clip(max=1e300), p_values / 2)
            else:
                roots = part.mean[places] / table.std_error[rows]
        single = zip((roots**2).tolist(), repeat(1.0), p_values.tolist(), strict=False)
        return {h.label: joint.get(h.label) or next(single) for h in hypotheses}, list(joint)

    def _drop(self, weights: Any) -> float:
        combinations = Combinations.of(self.part, weights)
        return Profile(self.part, self.X, self.log_likelihood, combinations).drop_at_zero()

    @property
    def description(self) -> str:
        if self.method == "profile":
            return "profile of the log-posterior"
        return method_of(self.part) if self.sandwich is None else self.sandwich.method

    def notes(self) -> Iterator[str]:
        part = self.part
        _, likelihood, columns, earlier, searched, reweighted = self.model
        if part.separated:
            return
        if not part.state.converged:
            yield "The fit did not reach the optimum, and the table takes it to. See converged_."
        if part.state.diagonal:
            yield (
                "The posterior is diagonal, so the intervals of correlated columns are too narrow, "
                "and the intercept's too unless the columns are centred. Use store_posterior=True, "
                "which is limited to 10,000 coefficients in fit and 5,000 in partial_fit."
            )
            return
        if self.method != "profile" and not part.rows:
            if self._score_variance() > ROUGH:
                yield self._rough("The intervals", "for this many coefficients")
            elif len(rare := self._rare(VERY_RARE)):
                names = listing(columns.coef_names[rare])
                yield self._rough(f"The intervals of {names}", "of them")
        before = None if earlier is None else moments_under(earlier, part.names)
        cavities = notes.cavities_of(part, before)
        table, moments = part.layout.table(part.state.theta), part.state.column_moments
        slopes = abs(table[:, part.layout.intercept :])
        spreads = slopes @ moments.variance**0.5 if moments else slopes.sum(axis=1)
        yield from likelihood.notes(table[:, 0], spreads)
        yield from notes.vanished_scales(part, columns)
        yield from mixed.rough_integrals(part, columns, likelihood)
        yield from notes.unlike_units(part, cavities, columns, searched)
        yield from [*notes.conflicts(part, cavities, before)] or self._joint_conflicts()
        if self.sandwich is not None:
            yield from self._few_clusters(self.sandwich)
            return
        yield from notes.overdispersion(part, likelihood, self.statistics["effective_df"])
        if reweighted:
            yield (
                "class_weight counts some rows as more than they are, so the intervals are too "
                "narrow. Use summary(X, y, method='sandwich')."
            )

    def _joint_conflicts(self) -> Iterator[str]:
        part = self.part
        earlier = self.model.earlier
        yield from notes.joint_conflicts(part, self.model.columns)
        if earlier is not None and max(len(earlier.names), len(part.names)) <= notes.MAX_JOINT:
            places = places_in(earlier, part.names)  # a new level's is -1, and is left unchecked
            covariance = np.pad(earlier.covariance, (0, 1))[np.ix_(places, places)]
            yield from notes.earlier_conflict(part, np.append(earlier.mean, 0)[places], covariance)

    def _few_clusters(self, sandwich: Sandwich) -> Iterator[str]:
        cure = "The default errors of a random intercept do better: a category under "
        cure += "Gaussian(scale='evidence')."
        if 0 < sandwich.n_groups < FEW_CLUSTERS:
            yield f"Errors from only {sandwich.n_groups} clusters tend to be too small. {cure}"
        flat = self.part.layout.in_any_score(self.part.penalty.flat)
        if len(confined := np.flatnonzero(flat & (sandwich.sole_clusters >= 0))):
            names = listing(notes.inputs_of(self.model.columns, confined))
            yield (
                f"The errors of {names} are too small: a column that is zero outside one cluster "
                f"leaves no residual there to cluster. {cure}"
            )

    def _rough(self, subject: str, reason: str) -> str:
        cure = "Use a stronger prior, or fewer columns."
        goodness = (
            self.part.state.goodness
        )  # a stream's has no null deviance; an old one's is empty
        from_one_fit = "null_deviance" in goodness or not goodness
        if self._suits_sites() and from_one_fit:
            cure = "Call summary(X, y) with exactly the data that the model was fitted on."
        elif self.part.penalty.flat.all() and self.model.earlier is None and from_one_fit:
            cure = "Call summary(X, y, method='profile'), or give the coefficients a prior."
        return (
            f"{subject} are rough: the rows say too little {reason}, so the posterior is skewed, "
            f"and the Laplace approximation describes it badly. {cure}"
        )


def moments_under(posterior: Posterior, names: list[str]) -> Array:
    """A posterior's means and standard deviations by name. A name it lacks has 0 and inf."""
    known = np.hstack([[part.mean, part.std_error] for part in posterior._parts])
    return np.append(known, [[0], [np.inf]], axis=1)[:, places_in(posterior, names)]


def places_in(posterior: Posterior, names: list[str]) -> list[int]:
    """Where a posterior has each name, or -1."""
    places = {name: place for place, name in enumerate(posterior.names)}
    return [places.get(name, -1) for name in names]
