"""A table of estimates and intervals."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mapreg._reports.tables import (
    Table,
    as_html,
    as_text,
    df_text,
    number_text,
    p_value_text,
    printable,
)
from mapreg._typing import Array

COLUMNS = "estimate", "std_error", "lower", "upper"
TEXTS = {"p_value": p_value_text, "df": df_text}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Summary:
    """What `summary` and `marginal_effects` return. It prints in a terminal and in a notebook.

    Attributes
    ----------
    names : list of str
        The intercept, then the columns; by class or target where there are several. Or the
        labels of the contrasts.
    estimate : ndarray
        The posterior mode, as in `intercept_` and `coef_`.
    std_error : ndarray
        The posterior standard deviation, with the noise held at its estimate; or the robust error.
    lower, upper : ndarray
        The ends of each interval.
    level : float
        The probability that an interval holds its coefficient.
    method : str
        How the intervals were found.
    odds_ratios : bool
        Whether the numbers are odds ratios rather than coefficients.
    classes : list of str or None
        A classifier's classes. Of two, the table gives the odds of the second by default.
    p_value : ndarray
        Twice the smaller posterior tail at a coefficient of zero: the classical p-value under a
        flat prior. NaN where a bound rules out one side, for fixed and reference rows, and for the
        levels of a category whose prior keeps them all; see `terms` for those.
    df : ndarray
        Each row's degrees of freedom, infinite where Student's t is not used.
    statistics : dict
        `n_rows`, `effective_df`, `log_likelihood`, `deviance`, `deviance_explained`, `dispersion`
        and `aic`, each where it exists. With several targets each is an array. A mixed model has
        its likelihood's `shape` or `scale` too, and no `log_likelihood` or `aic`, which would be
        conditional on its levels.
    notes : list of str
        Reasons to distrust the table.
    exponentiated : bool
        Whether the numbers are ratios of any kind rather than coefficients.
    reference : str or None
        The class that the others are set against, if one was chosen.
    random_terms : list of dict
        For each random term: its `group`, the names of its k `effects`, their k x k `covariance`
        in the score's units, its `n_levels`, and the `rows` of `names` that hold those levels.
        The term is printed in place of those rows.
    priors : list of str
        Of a mixed model, each prior as it was applied and what it covers.
    smooth_terms : list of dict
        For each of a formula's smooths: the `term`, its `size`, its `effective_df`, which is 1 for
        a straight line, and the `rows` of `names` in whose place it is printed.
    offset_rows : list of int
        The rows of a formula's offsets, which are not printed.
    terms : dict
        By the label of each term that no other contains, random ones aside, the test that it has
        no effect: ``(statistic, df, p_value)``. It is a Wald test, or under "profile" a
        likelihood-ratio test, and `df` is the numerator's. It is NaN for a term with bounds or with
        over 1,000 coefficients. A table of contrasts, effects or means has none.
    joint_terms : list of str
        Those of several coefficients, which are printed.
    by_f : bool
        Whether the statistics are F's, as they are if a dispersion is estimated, or chi-squared.
    subject : str or None
        What the rows are, if they are not coefficients or their contrasts.
    """

    names: list[str]
    estimate: Array
    std_error: Array
    lower: Array
    upper: Array
    level: float
    method: str
    odds_ratios: bool
    classes: list[str] | None
    p_value: Array
    df: Array
    statistics: dict[str, Any]
    notes: list[str]
    exponentiated: bool
    reference: str | None
    random_terms: list[dict[str, Any]] = field(default_factory=list)
    priors: list[str] = field(default_factory=list)
    smooth_terms: list[dict[str, Any]] = field(default_factory=list)
    offset_rows: list[int] = field(default_factory=list)
    terms: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    joint_terms: list[str] = field(default_factory=list)
    by_f: bool = False
    subject: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A table that was saved in format 1 ends at `classes`, and in format 3 at `reference`."""
        unknown = np.full(len(state["names"]), np.nan)
        added = {"p_value": unknown, "df": unknown, "statistics": {}, "notes": []}
        added |= {"exponentiated": state["odds_ratios"], "reference": None}
        added |= {"random_terms": [], "priors": [], "smooth_terms": [], "offset_rows": []}
        added |= {"terms": {}, "joint_terms": [], "by_f": False, "subject": None}
        vars(self).update(added | state)

    def to_frame(self, full: bool = False) -> Any:
        """Return the table as a pandas data frame.

        Parameters
        ----------
        full : bool, default=False
            Whether to add `p_value` and `df`.

        Returns
        -------
        pandas.DataFrame
            The columns `estimate`, `std_error`, `lower` and `upper`, indexed by name.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("Summary.to_frame needs pandas: pip install pandas") from error
        columns = [*COLUMNS, "p_value", "df"] if full else COLUMNS
        return pd.DataFrame({name: getattr(self, name) for name in columns}, index=self.names)

    def _header(self) -> list[str]:
        texts = []
        for name, values in self.statistics.items():
            digits = 10 if name == "n_rows" else 5
            texts.append(f"{name}=" + "/".join(f"{value:.{digits}g}" for value in np.ravel(values)))
        return texts

    def _priors(self) -> str:
        return f"Priors: {'; '.join(self.priors)}." if self.priors else ""

    @property
    def _is_level(self) -> Array:
        """Which rows hold a random term's levels, or a smooth's coefficients."""
        mask = np.zeros(len(self.names), dtype=bool)
        for term in *self.random_terms, *self.smooth_terms:
            mask[term["rows"]] = True
        return mask

    def _caption(self) -> str:
        subject = "Ratios" if self.exponentiated else "Coefficients"
        subject = "Odds ratios" if self.odds_ratios else subject
        subject = f"{self.subject}," if self.subject else subject
        caption = f"{subject} with {100 * self.level:.10g}% intervals. Method: {self.method}."
        if self.classes is None or self.subject:
            return caption
        if len(self.classes) == 2:
            against, event = self.classes[:: -1 if self.reference == self.classes[1] else 1]
            return f"{caption} The odds are of {event!r} against {against!r}."
        if self.reference is not None:
            return f"{caption} Each class is set against {self.reference!r}."
        return (
            f"{caption} Each class is set against the mean of all, and under a proper prior its "
            "interval includes that prior's doubt about the mean. To compare classes, give a "
            "reference."
        )

    def _rows(self) -> list[list[str]]:
        """The header and each row as text, with enough digits to tell an interval's ends apart."""
        with np.errstate(all="ignore"):
            ratio = abs(self.estimate) / np.subtract(self.upper, self.lower)
        digits = np.log10(np.nan_to_num(ratio, posinf=1).clip(10, 1e9)).astype(int) + 3
        shown = np.setdiff1d(np.flatnonzero(~self._is_level), self.offset_rows)
        more = ["p_value"] * bool(np.isfinite(self.p_value[shown]).any())
        more += ["df"] * (len(np.unique(self.df[shown])) > 1)
        rows = [["", *COLUMNS, *more]]
        for j in shown:
            places = digits[j], 4, digits[j], digits[j]
            numbers = (getattr(self, column)[j] + 0.0 for column in COLUMNS)
            cells = [f"{number:.{n}g}" for number, n in zip(numbers, places, strict=True)]
            cells += [TEXTS[column](getattr(self, column)[j]) for column in more]
            rows.append([printable(self.names[j]), *cells])
        return rows

    def _random_rows(self) -> list[list[str]]:
        """The header and each random term as text. A term has a scale for each of its effects."""
        correlated = any(len(term["effects"]) > 1 for term in self.random_terms)
        rows = [["group", "effects", "scale", *["correlation"] * correlated, "levels"]]
        for term in self.random_terms:
            scales = np.sqrt(term["covariance"].diagonal())
            correlations = (term["covariance"] / np.outer(scales, scales))[
                np.tril_indices(len(scales), -1)
            ]
            rows.append(
                [
                    printable(term["group"]),
                    ", ".join(map(printable, term["effects"])),
                    ", ".join(f"{scale:.4g}" for scale in scales),
                    *[", ".join(f"{each:.2f}" for each in correlations)] * correlated,
                    str(term["n_levels"]),
                ]
            )
        return rows

    def _smooth_rows(self) -> list[list[str]]:
        rows = [["smooth", "effective_df", "coefficients"]]
        for term in self.smooth_terms:
            rows.append([printable(term["term"]), f"{term['effective_df']:.2f}", str(term["size"])])
        return rows

    def _term_rows(self) -> list[list[str]]:
        rows = [["term", "F" if self.by_f else "chi_squared", "df", "p_value"]]
        for name in self.joint_terms:
            statistic, df, p_value = self.terms[name]
            cells = number_text(statistic, ".4g"), number_text(df, ".3g"), p_value_text(p_value)
            rows.append([printable(name), *cells])
        return rows

    def _tables(self) -> list[Table]:
        random = "Random effects, with standard deviations in the linear predictor's units."
        random += " to_frame() has each level." * any(len(t["rows"]) for t in self.random_terms)
        tests = "Tests that a whole term has no effect."
        if any(np.isnan(self.terms[name][2]) for name in self.joint_terms):
            tests += " A blank one has bounds, over 1,000 coefficients, or too few clusters."
        tables = [
            Table(self._term_rows(), tests),
            Table(self._smooth_rows(), "Smooths. A straight line has an effective_df of 1."),
            Table(self._random_rows(), random),
        ]
        return [Table(self._rows(), self._caption()), *(t for t in tables if len(t.rows) > 1)]

    def __repr__(self) -> str:
        return as_text(["  ".join(self._header()), self._priors()], self._tables(), self.notes)

    def _repr_html_(self) -> str:
        return as_html([", ".join(self._header()), self._priors()], self._tables(), self.notes)


def exponentiated(table: Summary, odds: bool, parameter: str | None) -> Summary:
    """The exponential of each estimate and end; the standard error is to first order.

    The row of a likelihood's log-`parameter` becomes that of the parameter.
    """
    if parameter and table.names[-1:] == [f"log({parameter})"]:
        table = replace(table, names=[*table.names[:-1], parameter])
    with np.errstate(over="ignore", invalid="ignore"):
        ratio, lower, upper = np.exp([table.estimate, table.lower, table.upper])
        error = ratio * table.std_error
    table = replace(table, estimate=ratio, std_error=error, lower=lower, upper=upper)
    return replace(table, odds_ratios=odds, exponentiated=True)
