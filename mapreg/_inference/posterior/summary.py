"""A table of estimates and intervals."""

from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np

from mapreg._typing import Array

COLUMNS = "estimate", "std_error", "lower", "upper"


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What a model's `summary` returns. It prints as a table, in a terminal and in a notebook.

    Attributes
    ----------
    names : list of str
        The intercept, then the columns; by class or target where there are several.
    estimate : ndarray
        The posterior mode, as in `intercept_` and `coef_`.
    std_error : ndarray
        The posterior standard deviation, with the noise held at its estimate.
    lower, upper : ndarray
        The ends of each interval.
    level : float
        The probability that an interval holds its coefficient.
    method : str
        How the intervals were found.
    odds_ratios : bool
        Whether the numbers are odds ratios rather than coefficients.
    classes : list of str or None
        A classifier's classes. Of two, the table gives the odds of the second.
    """

    names: list[str]
    estimate: Array
    std_error: Array
    lower: Array
    upper: Array
    level: float
    method: str
    odds_ratios: bool = False
    classes: list[str] | None = None

    def to_frame(self) -> Any:
        """Return the table as a pandas data frame.

        Returns
        -------
        pandas.DataFrame
            The columns `estimate`, `std_error`, `lower` and `upper`, indexed by name.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("Summary.to_frame needs pandas: pip install pandas") from error
        return pd.DataFrame({name: getattr(self, name) for name in COLUMNS}, index=self.names)

    def _caption(self) -> str:
        subject = "Odds ratios" if self.odds_ratios else "Coefficients"
        caption = f"{subject} with {100 * self.level:.10g}% intervals. Method: {self.method}."
        if self.classes is None:
            return caption
        if len(self.classes) == 2:
            return f"{caption} The odds are of {self.classes[1]!r} against {self.classes[0]!r}."
        return (
            f"{caption} Each class is set against the mean of all, and under a proper prior its "
            "interval includes that prior's doubt about the mean."
        )

    def _rows(self) -> list[list[str]]:
        """The header and each row as text, with enough digits to tell an interval's ends apart."""
        with np.errstate(all="ignore"):
            ratio = np.nan_to_num(abs(self.estimate) / (self.upper - self.lower), posinf=1)
        digits = np.log10(ratio.clip(10, 1e9)).astype(int) + 3
        rows = [["", *COLUMNS]]
        for j, name in enumerate(self.names):
            places = digits[j], 4, digits[j], digits[j]
            numbers = (getattr(self, column)[j] + 0.0 for column in COLUMNS)
            cells = [f"{number:.{n}g}" for number, n in zip(numbers, places, strict=True)]
            rows.append([name if name.isprintable() else repr(name), *cells])
        return rows

    def __repr__(self) -> str:
        rows = self._rows()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, self._caption()])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        head = "".join(f"<th>{cell}</th>" for cell in header)
        body = "".join(
            f"<tr><th>{escape(name)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
            for name, *cells in rows
        )
        # The classes stop a notebook from reading a name with dollar signs as a formula.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(self._caption())}'
            f"</caption><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        )


def as_odds_ratios(table: Summary) -> Summary:
    """The exponential of each estimate and end; the standard error is to first order."""
    with np.errstate(over="ignore"):
        ratio, lower, upper = np.exp([table.estimate, table.lower, table.upper])
        error = ratio * table.std_error
    return replace(
        table, estimate=ratio, std_error=error, lower=lower, upper=upper, odds_ratios=True
    )
