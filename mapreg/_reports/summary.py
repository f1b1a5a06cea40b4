"""A table of estimates and intervals."""

from dataclasses import dataclass, field, replace
from html import escape
from textwrap import fill
from typing import Any

import numpy as np

from mapreg._typing import Array

COLUMNS = "estimate", "std_error", "lower", "upper"
WIDTH = 100  # of the printed text around the table


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Summary:
    """What a model's `summary` returns. It prints as a table, in a terminal and in a notebook.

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
        flat prior. NaN where a bound rules out one side, and for fixed and reference rows.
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A table that was saved in format 1 ends at `classes`, and in format 3 at `reference`."""
        unknown = np.full(len(state["names"]), np.nan)
        added = {"p_value": unknown, "df": unknown, "statistics": {}, "notes": []}
        added |= {"exponentiated": state["odds_ratios"], "reference": None}
        added |= {"random_terms": [], "priors": [], "smooth_terms": [], "offset_rows": []}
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
        caption = f"{subject} with {100 * self.level:.10g}% intervals. Method: {self.method}."
        if self.classes is None:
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
            cells += [_rounded(column, getattr(self, column)[j]) for column in more]
            rows.append([_printable(self.names[j]), *cells])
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
                    _printable(term["group"]),
                    ", ".join(map(_printable, term["effects"])),
                    ", ".join(f"{scale:.4g}" for scale in scales),
                    *[", ".join(f"{each:.2f}" for each in correlations)] * correlated,
                    str(term["n_levels"]),
                ]
            )
        return rows

    def _smooth_rows(self) -> list[list[str]]:
        rows = [["smooth", "effective_df", "coefficients"]]
        for term in self.smooth_terms:
            rows.append(
                [_printable(term["term"]), f"{term['effective_df']:.2f}", str(term["size"])]
            )
        return rows

    def _tables(self) -> list[tuple[list[list[str]], str]]:
        """The rows and the caption of each."""
        tables = [(self._rows(), self._caption())]
        if self.smooth_terms:
            tables.append(
                (self._smooth_rows(), "Smooths. A straight line has an effective_df of 1.")
            )
        if self.random_terms:
            caption = "Random effects, with standard deviations in the linear predictor's units."
            caption += " to_frame() has each level." * bool(self._is_level.any())
            tables.append((self._random_rows(), caption))
        return tables

    def __repr__(self) -> str:
        texts = "  ".join(self._header()), self._priors()
        header = [fill(text, WIDTH, break_on_hyphens=False) for text in texts]
        tables = "\n\n".join(_as_text(*table) for table in self._tables())
        notes = [fill(f"Note: {note}", WIDTH, subsequent_indent="  ") for note in self.notes]
        return "\n".join(filter(None, [*header, tables, *notes]))

    def _repr_html_(self) -> str:
        texts = ", ".join(self._header()), self._priors()
        header = "".join(f"<p>{escape(text)}</p>" for text in texts if text)
        tables = "".join(_as_html(*table) for table in self._tables())
        notes = "".join(f"<p>Note: {escape(note)}</p>" for note in self.notes)
        # The classes stop a notebook from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{header}{tables}{notes}</div>'


def _as_text(rows: list[list[str]], caption: str) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    return "\n".join([*map(str.rstrip, lines), caption])


def _as_html(rows: list[list[str]], caption: str) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in rows[0])
    body = "".join(
        f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, *cells in (map(escape, row) for row in rows[1:])
    )
    return (
        f"<table><caption>{escape(caption)}</caption><thead><tr>{head}</tr></thead>"
        f"<tbody>{body}</tbody></table>"
    )


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _rounded(column: str, value: float) -> str:
    if np.isnan(value):
        return ""
    if column == "df":
        return f"{value:.1f}" if value < 100 else f"{value:.0f}" if value < 1e6 else f"{value:.1g}"
    return "<1e-16" if value < 1e-16 else f"{value:.2g}"


def exponentiated(table: Summary, odds: bool) -> Summary:
    """The exponential of each estimate and end; the standard error is to first order."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratio, lower, upper = np.exp([table.estimate, table.lower, table.upper])
        error = ratio * table.std_error
    table = replace(table, estimate=ratio, std_error=error, lower=lower, upper=upper)
    return replace(table, odds_ratios=odds, exponentiated=True)
