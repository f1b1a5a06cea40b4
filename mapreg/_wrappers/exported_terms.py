"""A formula's terms as scikit-learn's transformers, where it has any that do the same."""

from itertools import cycle, islice
from typing import Any

import numpy as np
from sklearn.preprocessing import FunctionTransformer, SplineTransformer

from mapreg._terms.columns import Columns
from mapreg._terms.expressions import FUNCTIONS
from mapreg._terms.formula.definitions import Definition


def number_coder(term: Definition) -> Any:
    """The transformer of a term without categories; None if it is a column as it stands."""
    kinds = [step.kind for step in term.steps if step.kind != "I"]
    if kinds in ([], ["column"]) and not term.size:
        is_bare = len(term.steps) < 2 and term.role == "fixed"
        return None if is_bare else "passthrough"  # the column may be there twice
    if kinds == ["column"]:
        knots = np.linspace(term.span[0], term.span[1], term.size - 2)[:, None]
        return SplineTransformer(knots=knots, extrapolation="linear")
    if len(kinds) == 2 and kinds[0] == "column" and not term.size:
        return FunctionTransformer(FUNCTIONS[kinds[1]], validate=True, kw_args={"dtype": float})
    raise _refusal(term)


def require_lone_category(term: Definition) -> None:
    if term.steps or len(term.categories) > 1:
        raise _refusal(term)


def _refusal(term: Definition) -> ValueError:
    return ValueError(
        f"The term {term.name!r} has no equivalent in scikit-learn. Serve the model itself, or "
        "compute that term as a column of X before the fit."
    )


def probe_table(columns: Columns) -> tuple[dict[str, list[Any]], list[int]]:
    """By name, columns of X that hold every level; and the place among them of each term's own."""
    terms = [columns.definition(j) for j in range(columns.count)]
    if columns.formula is None:
        names, places = [term.name for term in terms], list(range(columns.count))
    else:
        names = columns.formula.inputs
        if columns.formula.named:
            names = [name for name in names if name in columns.formula.columns]
        places = [names.index(term.columns[0]) for term in terms]
    values: list[list[Any]] = [[1.0]] * len(names)
    for j, levels in columns.levels.items():
        values[places[j]] = levels
    n_rows = max(2, *map(len, values))
    table = (list(islice(cycle(each), n_rows)) for each in values)
    return dict(zip(names, table, strict=True)), places
