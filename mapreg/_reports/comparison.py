"""A table that sets models of the same rows side by side."""

from dataclasses import dataclass
from typing import Any

from mapreg._reports.tables import Table, as_html, as_text, number_text, p_value_text, printable
from mapreg._typing import Array

COLUMNS = "log_likelihood", "df", "aic", "bic", "p_value", "loo", "loo_se"
CAPTION = "A lower aic or bic, and a higher loo, is better. A p_value is against the row above."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Comparison:
    """What `compare` returns. It prints as a table, in a terminal and in a notebook.

    Attributes
    ----------
    names : list
        The models' keys.
    log_likelihood : ndarray
        At the maximum, with any random effects integrated out. A quasi-likelihood has NaN.
    df : ndarray
        The parameters, scales included. Under a proper prior the coefficients count for less.
    aic, bic : ndarray
        Minus twice the log-likelihood, plus 2 or log(rows) for each parameter.
    p_value : ndarray
        Of the likelihood-ratio test against the model before, if that is nested in this one and
        neither has a given proper prior. Otherwise it is NaN.
    loo, loo_se : ndarray
        The sum of each row's log-density under the fit without it, and the standard error of that.
    notes : list of str
        Reasons to distrust the table.
    """

    names: list[Any]
    log_likelihood: Array
    df: Array
    aic: Array
    bic: Array
    p_value: Array
    loo: Array
    loo_se: Array
    notes: list[str]

    def to_frame(self) -> Any:
        """Return the table as a pandas data frame, with a row for each model."""
        import pandas as pd

        return pd.DataFrame({name: getattr(self, name) for name in COLUMNS}, index=self.names)

    def _table(self) -> Table:
        rows = [["", *COLUMNS]]
        for k, name in enumerate(self.names):
            cells = {column: number_text(getattr(self, column)[k], ".2f") for column in COLUMNS}
            cells |= {"df": f"{round(self.df[k], 2):g}", "p_value": p_value_text(self.p_value[k])}
            rows.append([printable(str(name)), *cells.values()])
        return Table(rows, CAPTION)

    def __repr__(self) -> str:
        return as_text([], [self._table()], self.notes)

    def _repr_html_(self) -> str:
        return as_html([], [self._table()], self.notes)
