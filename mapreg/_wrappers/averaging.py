"""Average a model's mean over X, a run of rows at a time, and report the results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from mapreg._caching import cached_property
from mapreg._estimators.prediction import targets_of
from mapreg._estimators.survival import SurvivalEstimator
from mapreg._inputs.parameters import checked_times
from mapreg._likelihoods.averaging import averaged_mean
from mapreg._reports.averages import Change, Predictor, Slope, Total, totals
from mapreg._reports.contrasts import Derived
from mapreg._reports.summary import Summary
from mapreg._terms.terms import Unseen
from mapreg._typing import Array
from mapreg._wrappers.changed_rows import Source
from mapreg._wrappers.variables import Variable

ENTRIES = 2**20  # of X that are worked on at once
MAX_ROWS = 10_000  # of a table
NO_BASELINE_ERRORS = (
    "There are no errors, since the model does not keep the doubt in Cox's baseline. "
    "likelihood='weibull' gives them."
)


class Row(NamedTuple):
    """One average, with an entry for each of the model's outputs."""

    values: Array
    gradients: Any  # sparse, in the order of the posterior's names
    sampled: Any  # their part in the random effects of groups that are only a sample
    deviations: Array  # that new levels add


class Averages:
    """Of the model's mean or, given `times`, of its chance of survival to each."""

    def __init__(self, source: Source, weights: Array | None, times: Any = None) -> None:
        self.source = source
        self.weights = np.ones(source.n_rows) if weights is None else weights
        self.model = source.model
        self.parts = self.model._posterior()._parts
        self.likelihood = self.model._fitted_likelihood()
        self.times = None if times is None else checked_times(times)
        if self.times is not None and not isinstance(self.model, SurvivalEstimator):
            raise ValueError("times is for the survival curves of MAPSurvivalRegression.")

    @cached_property
    def predictor(self) -> Predictor:
        raw = np.vstack([part.state.raw for part in self.parts])
        raw = raw if self.parts[0].layout.intercept else np.pad(raw, [(0, 0), (1, 0)])
        link = self.likelihood.link
        # An unknown link's scores are in the units of a typical row's, not of the raw intercept.
        layout = self.parts[0].layout
        typical = layout.table(self.parts[0].state.theta)[:, 0] * layout.intercept
        unit = 1.0 if link else max(1.0, 1e-3 * abs(typical).max())
        mean = None if link == "identity" else self._mean
        return Predictor(raw, mean, unit, partial(self._new_levels, len(raw)))

    def _mean(self, scores: Array, variances: Array | None) -> Array:
        if self.times is not None:
            return np.asarray(self.model._survival(self.times, scores, variances))
        if variances is None:
            return np.asarray(self.likelihood.expected_value(scores))
        return averaged_mean(self.likelihood, scores, variances)

    def _new_levels(self, n_scores: int, unseen: list[Unseen], n_rows: int) -> Any:
        shifts, _ = self.model._new_levels(unseen, n_scores, n_rows)
        if not any(self.model._averages(new.column) for new in unseen):
            return shifts, None
        return shifts, self.model._random_variances(unseen, n_scores, n_rows)

    def of(self, requests: Sequence[Change | Slope], chosen: Array) -> list[Total]:
        """The average for each request, over the `chosen` rows."""
        source = self.source
        chosen = chosen[self.weights[chosen] > 0]
        if not len(chosen):
            raise ValueError("A level of by has only rows of no weight. Leave them out of X.")
        n_scores = len(self.predictor.coefficients)
        width = max(len(source.names), min(len(requests), 64) * n_scores**2, n_scores**3)
        width = max(width, sum(term.n_entries for term in source.columns.terms))
        width *= 1 if self.times is None else len(self.times)
        found: list[Total] = []
        for run in gen_batches(len(chosen), max(ENTRIES // width, 256)):
            rows = source.rows(run if len(chosen) == source.n_rows else chosen[run])
            sums = totals(self.predictor, rows, self.weights[chosen[run]], requests)
            found = list(map(Total.plus, found, sums)) if found else sums
        return [total.average for total in found]

    @cached_property
    def _groupings(self) -> dict[tuple[str, ...], Array]:
        """The coefficients of the random effects, by their grouping columns."""
        found: dict[tuple[str, ...], Array] = {}
        blocks = self.parts[0].prior_blocks
        for block in (blocks.items[k] for k in blocks.random_effects):
            names = self.source.columns.definition(block.grouping or 0).categories
            names = tuple(name.rpartition("__")[2] for name in names)  # less a Pipeline's prefix
            found[names] = np.append(found.get(names, block.columns[:0]), block.columns)
        return found

    def is_of_interest(self, variable: Variable) -> bool:
        """Whether the model uses it, and not only as an offset or to group the rows."""
        part = self.parts[0]
        is_known = ~part.layout.in_any_score(~part.fixed)
        for names, coefficients in self._groupings.items():
            is_known[coefficients] |= variable.name.rpartition("__")[2] in names
        return not is_known[variable.places].all()

    def row(self, total: Total, named: list[str]) -> Row:
        """The rows' groups count as a sample of groups, unless their column is `named`."""
        layout = self.parts[0].layout
        asked = {name.rpartition("__")[2] for name in named}
        is_sampled = np.zeros(total.gradient.shape[2], dtype=bool)
        for names, coefficients in self._groupings.items():
            is_sampled[1 + coefficients] = not set(names) <= asked

        def flat(gradient: Array) -> Any:
            table = gradient.reshape(-1, len(is_sampled))[:, int(not layout.intercept) :]
            return sparse.csr_array(layout.flat(table).reshape(len(gradient), -1))

        variances = np.where(np.isnan(total.value), np.nan, 0)
        columns = {column for column, _ in total.in_new_levels} - self.model._random_columns
        for column in columns:
            slopes = (each for (j, _), each in total.in_new_levels.items() if j == column)
            variances += (sum(each**2 for each in slopes) * self.model._new_level(column)[1]).sum(1)
        return Row(
            total.value, flat(total.gradient), flat(total.gradient * is_sampled), np.sqrt(variances)
        )

    def summary(
        self,
        rows: dict[str, Row],
        of_means: bool,
        notes: list[str],
        y: Any,
        level: float,
        method: str,
        sample_weight: Any,
        groups: Any,
    ) -> Summary:
        """The table of each output's rows in turn."""
        values, gradients, sampled, deviations = zip(*rows.values(), strict=True)
        outputs, quantity, limits = self.outputs(len(values[0]))
        order = np.arange(len(rows) * len(outputs)).reshape(len(rows), -1).T.ravel()
        derived = Derived(
            [output + name for output in outputs for name in rows],
            sparse.csr_array(sparse.vstack(gradients))[order],
            sparse.csr_array(sparse.vstack(sampled))[order],
            np.concatenate(values)[order],
            np.concatenate(deviations)[order],
        )
        X = None
        if y is not None or method != "auto":
            X = self.source.transformed(self.source.X)
            y = targets_of(self.model, X, y)
        table: Summary = self.model._report(X, y, level, method, sample_weight, groups, derived)
        table = replace(table, notes=[*notes, *table.notes])
        if self.times is not None and not self.likelihood.sum_over_rows:
            unknown = np.full(len(table.names), np.nan)
            table = replace(table, std_error=unknown, lower=unknown, upper=unknown, p_value=unknown)
            table.notes.append(NO_BASELINE_ERRORS)
        if not of_means:
            return replace(table, subject=f"Average effects on {quantity}")
        lower, upper = np.clip([table.lower, table.upper], *limits)
        no_tests = np.full(len(lower), np.nan)
        subject = f"Averages of {quantity}"
        return replace(table, subject=subject, lower=lower, upper=upper, p_value=no_tests)

    def outputs(self, count: int) -> tuple[list[str], str, tuple[float, float]]:
        """The prefix of each output's rows, what they are in words, and their range."""
        if (classes := vars(self.model).get("classes_")) is not None:
            if count == 1:
                return [""], f"the probability of {classes.tolist()[1]!r}", (0, 1)
            return [f"{label}: " for label in classes], "each class's probability", (0, 1)
        if self.times is not None:
            return [f"time {time:g}: " for time in self.times], "the chance of survival", (0, 1)
        prefixes = [f"y{k}: " * (count > 1) for k in range(count)]
        formula = self.source.columns.formula
        lowest = -np.inf if self.likelihood.support == "real" else 0
        highest = 1 if self.likelihood.support in ("shares", "fractions") else np.inf
        mean = f"the mean of {(formula and formula.response) or 'y'}"
        return prefixes, self.likelihood.quantity or mean, (lowest, highest)


def require_few_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"A table of effects or means is limited to {MAX_ROWS:,} rows, and this one would have "
            f"{count:,}. Ask for fewer columns or levels."
        )
