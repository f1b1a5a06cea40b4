"""Apply a formula to training rows: which terms it has, their levels and their knots."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from mapreg._inputs import categories, dask_blocks, smooths
from mapreg._inputs.factors import Factor
from mapreg._inputs.frames import (
    as_frame,
    as_table,
    boolean_columns,
    columns_at,
    is_dask,
    is_frame,
    sample_of,
    take_rows,
)
from mapreg._inputs.model_frame import ModelFrame, NamedColumns, absent, input_names, positions_in
from mapreg._terms.columns import Columns, listing
from mapreg._terms.expressions import columns_in
from mapreg._terms.formula.algebra import Expanded, expanded
from mapreg._terms.formula.definitions import Definition, Formula, fixed_term, random_terms
from mapreg._terms.formula.parser import Syntax, syntax_of
from mapreg._terms.formula.tokens import fault
from mapreg._typing import Array

MAX_COEFFICIENTS = 10_000_000


class Applied(NamedTuple):
    """A formula's columns, and the rows that were read to find them."""

    columns: Columns
    frame: ModelFrame


def response_in(X: Any, text: Any) -> Any:
    """The column that the formula's left side names; None if it has no left side."""
    syntax = syntax_of(text)
    if syntax.response is None:
        return None
    X = as_table(X)
    names, named = input_names(X)
    if syntax.response not in names:
        message = f"{absent(syntax.response, names, named)} Or pass y."
        raise fault(syntax.text, 0, message)
    j = names.index(syntax.response)
    if is_frame(X):
        return X.get_column(X.columns[j]).to_native()
    return X.iloc[:, j] if hasattr(X, "iloc") else X[:, j]


def first_columns(
    X: Any,
    text: Any,
    listed: Any,
    prior: Any,
    earlier: Mapping[str, Any],
    weights: Array | None,
) -> Applied:
    """`listed` is `categorical_features`.

    A posterior that is the prior gives the `earlier` levels or knots of a term, by its label.
    """
    syntax = syntax_of(text)
    names, named = input_names(X)
    positions = {name: j for j, name in enumerate(names)}
    expansion, unlisted = _expansion(X, syntax, positions, named, listed)
    fixed = [fixed_term(product) for product in expansion.products]
    slopes = [fixed_term(each) for part in expansion.random for each in part.effects if each]
    terms = [*fixed, *slopes, *(fixed_term(part.group) for part in expansion.random)]
    formula = Formula(
        text=syntax.text,
        response=syntax.response,
        intercept=syntax.intercept,
        terms=terms,
        inputs=names,
        named=named,
    )
    _require_sound(formula, syntax)
    inputs = _read(X, formula, weights)
    if isinstance(inputs.X, np.ndarray):
        categories.require_no_text(inputs.X, [positions[name] for name in formula.numeric])
    unlisted &= {name for term in [*fixed, *slopes] for name in term.categories}
    for name in sorted(unlisted):
        categories.require_words(inputs.factor(name), name)
    crossed = [term for term in terms if len(term.categories) > 1]
    formula = _with_orders(formula, inputs, [*crossed, *slopes])
    first_levels = {name: levels[0] for name, levels in formula.levels.items()}
    cells = partial(_cells, inputs, formula.levels, [])
    terms = [smooths.with_knots(term, inputs, X, earlier.get(term.name)) for term in fixed]
    formula = replace(formula, terms=terms + random_terms(expansion.random, cells, first_levels))
    known = {j: earlier.get(term.name, []) for j, term in enumerate(formula.terms)}
    known = {j: levels for j, levels in known.items() if formula.terms[j].categories}
    columns = _with_levels(Columns.of(formula, known), inputs, prior)
    if not is_dask(X):
        alone = {j: t.name for j, t in enumerate(fixed) if t.categories and t.name in unlisted}
        categories.warn_of_identifiers({j: inputs.factor(alone[j]) for j in alone}, columns, prior)
    return Applied(columns, ModelFrame(formula, inputs))


def further_columns(X: Any, fitted: Columns, prior: Any, weights: Array | None) -> Applied:
    """The `fitted` terms, with any levels that these rows bring."""
    before = fitted.formula
    assert before is not None
    inputs = _read(X, before, weights)
    formula = _with_orders(before, inputs, [])
    for name in {name for term in before.terms for name in columns_in(term.steps, "indicator")}:
        if new := [level for level in formula.levels[name] if level not in before.levels[name]]:
            raise ValueError(
                f"The column {name!r} has a random slope for each level of the first rows, which "
                f"lacked {listing(new)}. Start afresh, with first rows that have every level."
            )
    for term in (term for term in formula.terms if term.span):
        smooths.warn_if_far(term, inputs)
    columns = _with_levels(replace(fitted, formula=formula), inputs, prior)
    return Applied(columns, ModelFrame(formula, inputs))


def _expansion(
    X: Any, syntax: Syntax, positions: dict[str, int], named: bool, listed: Any
) -> tuple[Expanded, set[str]]:
    """The terms, and the columns that are categories only because they hold text."""
    names = list(positions)
    for name, place in syntax.columns.items():
        if name not in positions:
            raise fault(syntax.text, place, absent(name, names, named))
    others = [name for name in names if name != syntax.response] if syntax.has_dot else []
    used = list(dict.fromkeys([*syntax.columns, *others]))
    declared, flags = {}, set()
    if used and hasattr(X, "columns"):
        places = [positions[name] for name in used]
        frame = sample_of(X.iloc[:, places]) if is_dask(X) else columns_at(X, places)
        declared = {used[k]: found for k, found in categories.text_columns(frame).items()}
        flags = {used[k] for k in boolean_columns(frame)}
    chosen = categories.listed_columns(listed, Columns(len(names)), names if named else [])
    stated = {names[j] for j in chosen}
    text = {name for name, found in declared.items() if not found}
    expansion = expanded(syntax, others, declared.keys() | stated)
    if flags and (flags := flags & _without_margins(expansion, syntax.intercept)):
        expansion = expanded(syntax, others, declared.keys() | stated | flags)
    return expansion, text - stated - syntax.codes


def _without_margins(expansion: Expanded, intercept: bool) -> set[str]:
    """The columns that are in a term whose other variables are not a term too.

    There R gives a boolean two coefficients. Elsewhere its one is that of a 0/1 number.
    """
    found = set()
    for products in [[()] * intercept + expansion.products, *(p.effects for p in expansion.random)]:
        terms = set(map(frozenset, products))
        found |= {v.label for term in terms for v in term if term - {v} not in terms}
    return found


def _require_sound(formula: Formula, syntax: Syntax) -> None:
    if (name := formula.response) in formula.columns:
        message = f"{name!r} is on both sides of the formula, and would predict itself."
        raise fault(syntax.text, syntax.columns[name], message)
    labels = [term.name for term in formula.terms if term.size]
    if len(set(labels)) < len(labels):
        raise ValueError("The formula has two smooths of the same number. Keep one.")
    if not (formula.terms or formula.intercept):
        raise fault(syntax.text, syntax.right.place, "The formula has nothing to estimate.")


def _read(X: Any, formula: Formula, weights: Array | None) -> NamedColumns:
    """X's columns, or those of the few rows that stand for a Dask collection."""
    positions = positions_in(X, formula)
    if is_dask(X):
        X = as_table(_telling_rows(X, formula, positions))
    if not X.shape[0]:
        raise ValueError("X has no rows.")
    return NamedColumns(X, positions, formula.numeric, weights)


def _telling_rows(X: Any, formula: Formula, positions: dict[str, int]) -> Any:
    """In one pass: a row of each block for each level, combination and end of a smooth."""
    has_levels = any(term.categories or term.size for term in formula.terms)
    tell = partial(_telling_rows_of_block, formula, positions)
    parts = dask_blocks.on_each(tell, X, None if has_levels else 1)
    if not hasattr(X, "columns"):
        return np.concatenate(parts)
    return nw.concat([as_frame(part) for part in parts]).to_native()


def _telling_rows_of_block(formula: Formula, positions: dict[str, int], block: Any) -> Any:
    if not len(block):
        return block
    inputs = NamedColumns(as_table(block), positions, formula.numeric)
    rows = [np.zeros(1, dtype=int)]
    for term in formula.terms:
        if names := [*term.categories, *columns_in(term.steps, "indicator")]:
            rows.append(np.unique(inputs.cells(names)[0], return_index=True)[1])
        elif term.size:
            values = inputs.computed(term.steps, term.name)
            rows.append(np.append(np.unique(values, return_index=True)[1][:2], values.argmax()))
    return take_rows(block, np.unique(np.concatenate(rows)))


def _with_orders(formula: Formula, inputs: NamedColumns, terms: list[Definition]) -> Formula:
    """With the levels of these terms' categories, and any more of those that it has."""
    names = list(dict.fromkeys([*formula.levels, *(n for term in terms for n in term.categories)]))
    if not names:
        return formula
    known = {j: formula.levels.get(name, []) for j, name in enumerate(names)}
    factors = {j: inputs.factor(name) for j, name in enumerate(names)}
    columns = Columns(len(names), np.array(names, dtype=object), known)
    levels = categories.with_levels(columns, factors, None).levels
    return replace(formula, levels={names[j]: levels[j] for j in levels})


def _cells(
    inputs: NamedColumns,
    levels: dict[str, list[Any]],
    known: list[tuple[Any, ...]],
    names: Sequence[str],
) -> list[tuple[Any, ...]]:
    """The `known` combinations of these categories' levels, and those that have weight here."""
    codes, cells = inputs.cells(names)
    counts = np.bincount(codes, inputs.weights, len(cells))
    seen = {*known, *(cell for cell, count in zip(cells, counts, strict=True) if count)}
    ranks = [{level: k for k, level in enumerate(levels[name])} for name in names]
    return sorted(seen, key=lambda cell: [r.get(c, -1) for r, c in zip(ranks, cell, strict=True)])


def _with_levels(columns: Columns, inputs: NamedColumns, prior: Any) -> Columns:
    assert columns.formula is not None
    levels = dict(columns.levels)
    factors: dict[int, Factor] = {}
    count = sum(term.size or 1 for term in columns.formula.terms)
    for j, known in columns.levels.items():
        names = columns.definition(j).categories
        if len(names) > 1:
            levels[j] = _cells(inputs, columns.formula.levels, known, names)
        else:
            factors[j] = inputs.factor(names[0])
        count += int(np.count_nonzero(factors[j].counts)) if j in factors else len(levels[j])
        if count > MAX_COEFFICIENTS:
            raise ValueError(
                f"A formula is limited to {MAX_COEFFICIENTS:,} coefficients, and this one passes "
                f"that at the term {columns.name(j)!r}. Use fewer interactions of large categories."
            )
    return categories.with_levels(replace(columns, levels=levels), factors, prior)
