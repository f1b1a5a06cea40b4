"""Which coefficients a model has, and where each lies in the flat vector `theta`.

Picture a table with a row for each linear predictor, or score, and a column for each column of the
design, the ones first. A score need not have every column, and a free parameter is a score with an
intercept alone. `theta` holds the entries that exist, row after row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mapreg._terms.columns import Columns
from mapreg._typing import Array


class Predictor(NamedTuple):
    """One of a likelihood's scores, and the terms that enter it.

    At most one may lack an `intercept`. A constant added to it must then change nothing, once it
    is added to any other scores too, as in Cox's model and in a model with thresholds.
    """

    name: str = ""
    columns: Sequence[int | str] | None = None  # of the input, by place or name; None for them all
    intercept: bool = True

    @classmethod
    def parameter(cls, name: str) -> Self:
        """A free parameter: the same number for every row, with no prior."""
        return cls(name, ())

    def encoded(self, of_input: Columns | None) -> Self:
        """With the places of its columns' coefficients, of which a category has several."""
        if not self.columns or of_input is None:
            return self
        known = {key: j for j in range(of_input.count) for key in (j, of_input.name(j))}
        if unknown := [key for key in self.columns if key not in known]:
            lack = "The formula has no term" if of_input.formula else "X has no column"
            raise ValueError(f"{lack} {unknown[0]!r}, which {self.name!r} is to have.")
        inputs = [known[key] for key in self.columns]
        return self._replace(columns=of_input.coefficients(inputs).tolist())


@dataclass(frozen=True, eq=False)
class Layout:
    intercept: bool  # whether the design has a column of ones
    n_features: int
    n_scores: int = 1
    present: Array | None = None  # a mask of the table; None if it is full
    # Whether only differences between a row's scores matter, as under a softmax.
    shift_invariant: bool = False
    names: list[str] = field(default_factory=list)  # of the scores, if they have any
    n_softmax: int = 1  # the first scores, if they alone are shift invariant

    @classmethod
    def of(
        cls,
        predictors: Sequence[Predictor],
        intercept: bool,
        n_features: int,
        shift_invariant: bool = False,
    ) -> Self:
        names = [each.name for each in predictors] if any(each.name for each in predictors) else []
        full = cls(intercept, n_features, len(predictors), None, shift_invariant, names)
        if all(each.columns is None and each.intercept for each in predictors):
            return full
        assert sum(not each.intercept for each in predictors) <= 1
        assert not shift_invariant
        present = np.zeros((len(predictors), 1 + n_features), dtype=bool)
        for row, predictor in zip(present, predictors, strict=True):
            row[0] = predictor.intercept
            columns = predictor.columns
            row[1:][slice(None) if columns is None else np.array(columns, dtype=int)] = True
            if not (intercept or row[1:].any()):
                raise ValueError(
                    f"Without an intercept there would be nothing of {predictor.name!r}, which has "
                    "no columns, and is estimated as an intercept is. Keep the intercept, or give "
                    "the likelihood that parameter."
                )
        if not present.any():
            raise ValueError(
                "This model has no intercept, so it needs a column. For the model in which no "
                "column has an effect, give any column the prior Fixed(0)."
            )
        return replace(full, present=present[:, int(not intercept) :])

    @property
    def shape(self) -> tuple[int, int]:
        """That of the table."""
        return self.n_scores, self.n_features + self.intercept

    @property
    def size(self) -> int:
        """The length of theta."""
        if self.present is None:
            return self.n_scores * (self.n_features + self.intercept)
        return int(np.count_nonzero(self.present))

    @property
    def mask(self) -> Array:
        """Which entries of the table are coefficients."""
        return np.ones(self.shape, dtype=bool) if self.present is None else self.present

    @property
    def n_slopes(self) -> int:
        """The coefficients that are not intercepts."""
        if self.present is None:
            return self.n_scores * self.n_features
        return int(np.count_nonzero(self.present[:, self.intercept :]))

    @property
    def is_glm(self) -> bool:
        """Whether there is one score, with every column."""
        return self.n_scores == 1 and self.present is None

    @property
    def n_shared(self) -> int:
        """The scores that can all move together unseen, and so have a joint prior in common."""
        return self.n_scores if self.shift_invariant else self.n_softmax

    @property
    def anchor(self) -> int | None:
        """The score without an intercept, whose level the others are measured from."""
        if self.present is None or not self.intercept or self.present[:, 0].all():
            return None
        return int(self.present[:, 0].argmin())

    def table(self, theta: Array, fill: Any = 0) -> Array:
        """Theta with a row for each score, which may be a view. Several thetas are stacked."""
        if self.present is None:
            return theta.reshape(-1, self.n_features + self.intercept)
        thetas = theta.reshape(-1, self.size)
        tables = np.full((len(thetas), *self.shape), fill, dtype=theta.dtype)
        tables[:, self.present] = thetas
        return tables.reshape(-1, self.shape[1])

    def flat(self, table: Array) -> Array:
        """The inverse of `table`."""
        if self.present is None:
            return table.ravel()
        return np.ravel(table.reshape(-1, *self.shape)[:, self.present])

    def by_column(self, values: Array) -> Array:
        """For each coefficient, the value of its column in the design."""
        return self.flat(np.tile(values, (self.n_scores, 1)))

    def in_any_score(self, mask: Array) -> Array:
        """Which columns of X have a coefficient in this mask of theta."""
        return np.asarray(self.table(mask)[:, self.intercept :].any(axis=0))

    def columns_of(self, places: Array) -> Array:
        """The columns in the design of the coefficients at these places of theta."""
        return places % self.shape[1] if self.present is None else self.present.nonzero()[1][places]

    def places(self, features: Array) -> Array:
        """Where theta has the coefficients of these columns of X, score after score."""
        cells = (
            np.arange(self.n_scores)[:, None] * self.shape[1] + self.intercept + features
        ).ravel()
        if self.present is None:
            return np.asarray(cells)
        present = self.present.ravel()
        return np.asarray(present.cumsum()[cells[present[cells]]] - 1)

    def patterns(self, features: Array) -> list[tuple[Array, int]]:
        """Each mask of these columns of X that some scores have, and how many scores have it."""
        if self.present is None:
            return [(np.ones(len(features), dtype=bool), self.n_scores)]
        rows = self.present[:, features + self.intercept]
        masks, counts = np.unique(rows[rows.any(axis=1)], axis=0, return_counts=True)
        return list(zip(masks, counts.tolist(), strict=True))

    def of_columns(self, columns: Array) -> Self:
        """The layout of these sorted columns of the design, among which are any ones."""
        present = None if self.present is None else self.present[:, columns]
        return replace(self, n_features=len(columns) - self.intercept, present=present)

    def widened(self, places: Array, n_features: int) -> Self:
        """With its columns at `places` among more. The scores that had them all get the rest."""
        if self.present is None:
            return replace(self, n_features=n_features)
        first = int(self.intercept)
        has_all = self.present[:, first:].all(axis=1, keepdims=True)
        present = np.repeat(has_all, first + n_features, axis=1)
        present[:, np.append(np.arange(first), places + first)] = self.present
        return replace(self, n_features=n_features, present=present)

    def coefficient_names(self, columns: Iterable[Any], scores: Sequence[str]) -> list[str]:
        """As "score: column", where the score has a name. A free parameter has its own alone."""
        columns = ["intercept"] * self.intercept + [str(name) for name in columns]
        present = np.ones(self.shape, dtype=bool) if self.present is None else self.present
        names = []
        for score, row in zip(scores, present, strict=True):
            if self.present is not None and self.intercept and not row[1:].any():
                names += [score or "intercept"] * bool(row[0])
            else:
                prefix = f"{score}: " if score else ""
                names += [prefix + columns[j] for j in np.flatnonzero(row)]
        return names
