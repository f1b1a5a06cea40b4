"""Average marginal effects and marginal means, through whatever wraps the model."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from mapreg._inputs.parameters import option
from mapreg._inputs.weights import row_weights
from mapreg._reports.averages import Change, Slope
from mapreg._reports.summary import Summary
from mapreg._terms.terms import label
from mapreg._typing import Array
from mapreg._wrappers.averaging import Averages, require_few_rows
from mapreg._wrappers.changed_rows import Level, Source
from mapreg._wrappers.variables import (
    Variable,
    checked_values,
    listed,
    own_levels,
    position_of,
    variable_at,
)

METHODS = "auto", "sandwich"


def marginal_effects(
    model: Any,
    X: Any,
    columns: Sequence[str | int] | str | None = None,
    *,
    by: Sequence[str | int] | str | int | None = None,
    times: ArrayLike | None = None,
    y: ArrayLike | None = None,
    level: float = 0.95,
    method: Literal["auto", "sandwich"] = "auto",
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Summary:
    """Average over the rows what each input column does to the mean of y, in the units of both.

    A number has its slope. A category or a 0/1 column has the difference of each level from the
    first, with every row set to each in turn. Interactions, smooths and a Pipeline's earlier steps
    all count. Errors come from the posterior, by the delta method.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        A fitted model from `mapreg`, or any nesting of these wrappers that ends in one.
    X : array, data frame or sparse matrix of shape (n_samples, n_features)
        The rows to average over, as `model.predict` takes them.
    columns : list of names or positions, optional
        By default, all that the model uses but offsets and grouping columns.
    by : column or list of columns, optional
        Each of their levels or combinations gets an average, over its own rows.
    times : float or array, optional
        For a survival model, whose mean is otherwise its risk: the times at which to take the
        chance of survival, in rows such as "time 12: age". Under Cox's model they have no errors.
    y, level, method, groups
        As for `summary`. "sandwich" needs X and y to be the training rows.
    sample_weight : array of shape (n_samples,), optional
        The weights of the average, and of the training rows if y is given.

    Returns
    -------
    Summary
        With rows such as "age", "arm[B]" and "age | sex[F]". A classifier's mean is its second
        class's probability or, with more classes, each one's, as in "setosa: age".

    Examples
    --------
    >>> from mapreg import MLELinearRegression, marginal_effects
    >>> X, y = [[0], [1], [2], [3]], [0.1, 0.9, 4.1, 8.9]
    >>> model = MLELinearRegression(formula="I(x0**2)").fit(X, y)
    >>> marginal_effects(model, X).estimate.round(2)
    array([2.96])
    """
    option(method, "method", METHODS)
    source = Source(model, X)
    averages = Averages(source, row_weights(sample_weight, source.n_rows), times)
    variables, notes = _with_effects(source, averages, columns)
    requests: list[Change | Slope] = []
    # Each one's name, its request, and any request that it is set against.
    rows: list[tuple[str, int, int | None]] = []
    for variable in variables:
        first = len(requests)
        if variable.slope:
            rows.append((variable.name, first, None))
            requests.append(variable.slope)
        for k, value in enumerate(variable.levels or []):
            rows += [(_named(variable.name, value), first + k, first)] * bool(k)
            requests.append({variable.position: Level(value)})
    by_positions = [] if by is None else [position_of(source, column) for column in listed(by)]
    subsets = _subsets(source, by_positions, len(rows))
    names = [variable.name for variable in variables if variable.is_category]
    names += [source.names[position] for position in by_positions]
    table = {}
    for suffix, chosen in subsets.items():
        found = averages.of(requests, chosen)
        for name, request, against in rows:
            total = found[request] if against is None else found[request].plus(found[against], -1)
            table[name, suffix] = averages.row(total, names)
    ordered = {name + suffix: table[name, suffix] for name, *_ in rows for suffix in subsets}
    return averages.summary(ordered, False, notes, y, level, method, sample_weight, groups)


def marginal_means(
    model: Any,
    X: Any,
    at: str | int | Sequence[str | int] | Mapping[str | int, Any],
    *,
    times: ArrayLike | None = None,
    y: ArrayLike | None = None,
    level: float = 0.95,
    method: Literal["auto", "sandwich"] = "auto",
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Summary:
    """Average the prediction with every row set to each level, value or combination in turn.

    Parameters
    ----------
    model, X
        As for `marginal_effects`.
    at : column, list of columns, or dict
        A column stands for each of its levels. A dict gives each column's values, as in
        ``{"age": [30, 50], "arm": ["B"]}``. Several columns give every combination.
    times, y, level, method, sample_weight, groups
        As for `marginal_effects`.

    Returns
    -------
    Summary
        With rows such as "arm[A]", "arm[A]:sex[F]" and "age[30]", and no p-values.
    """
    option(method, "method", METHODS)
    source = Source(model, X)
    averages = Averages(source, row_weights(sample_weight, source.n_rows), times)
    settings = _settings(source, at)
    require_few_rows(prod(len(values) for _, values in settings))
    variables = [variable for variable, _ in settings]
    changes = {}
    for values in product(*(values for _, values in settings)):
        pairs = list(zip(variables, values, strict=True))
        name = ":".join(_named(variable.name, value) for variable, value in pairs)
        changes[name] = {
            v.position: Level(x) if v.levels and x in v.levels else x for v, x in pairs
        }
    found = averages.of(list(changes.values()), np.arange(source.n_rows))
    names = [variable.name for variable in variables]
    rows = {name: averages.row(total, names) for name, total in zip(changes, found, strict=True)}
    return averages.summary(rows, True, [], y, level, method, sample_weight, groups)


def _named(column: str, value: Any) -> str:
    return f"{column}[{label(value)}]"


def _subsets(source: Source, positions: list[int], n_effects: int) -> dict[str, Array]:
    """The rows of each combination of these columns' levels, by what it adds to a name."""
    subsets = {"": np.arange(source.n_rows)}
    for position in positions:
        levels = own_levels(source, position, "Cut it into a few bins to use it as by.")
        require_few_rows(len(subsets) * len(levels) * n_effects)
        factor, name = source.factor(position), source.names[position]
        codes = {value: code for code, value in enumerate(factor.values)}
        subsets = {
            f"{start}{':' if start else ' | '}{_named(name, value)}": chosen
            for start, rows in subsets.items()
            for value in levels
            if len(chosen := rows[factor.codes[rows] == codes[value]])
        }
    require_few_rows(n_effects)
    return subsets


def _used(source: Source, column: Any) -> Variable:
    variable = variable_at(source, position_of(source, column))
    if not len(variable.places):
        raise ValueError(f"The model does not use the column {variable.name!r}.")
    return variable


def _with_effects(
    source: Source, averages: Averages, columns: Any
) -> tuple[list[Variable], list[str]]:
    """The columns that get rows, and notes on those that cannot."""
    if columns is None:
        every = (variable_at(source, j) for j in range(len(source.names)))
        variables = [variable for variable in every if averages.is_of_interest(variable)]
    else:
        variables = list(
            {v.position: v for v in (_used(source, c) for c in listed(columns))}.values()
        )
    notes = [f"The column {each.name!r} {each.obstacle}." for each in variables if each.obstacle]
    variables = [variable for variable in variables if not variable.obstacle]
    if (notes and columns is not None) or not variables:
        raise ValueError(" ".join(notes) or "There is no column whose effect can be given.")
    return variables, notes


def _settings(source: Source, at: Any) -> list[tuple[Variable, list[Any]]]:
    settings = []
    for column in listed(at):
        variable = _used(source, column)
        if isinstance(at, Mapping):
            settings.append((variable, checked_values(variable, at[column])))
        else:
            cure = f"Say which to use, as in {{{variable.name!r}: [1, 2]}}."
            levels = variable.levels or own_levels(source, variable.position, cure)
            settings.append(
                (variable, [v for v in levels if v is not None or variable.is_category])
            )
    if len({variable.position for variable, _ in settings}) < max(len(settings), 1):
        raise ValueError(f"at must name one column or more, each once; got {at!r}.")
    return settings
