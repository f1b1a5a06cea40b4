"""A formula's terms as plain data: what each is made of, and what it is called."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from mapreg._caching import cached_property
from mapreg._terms.expressions import Step, columns_in, product_of
from mapreg._terms.formula.algebra import RandomPart
from mapreg._terms.formula.parser import Variable
from mapreg._terms.references import reference_cells
from mapreg._terms.terms import level_names

MAX_EFFECTS = 20  # of one grouping
MAX_GROUPINGS = 100

Cells: TypeAlias = Callable[[Sequence[str]], list[tuple[Any, ...]]]


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A product of categories and a number, either of which may be absent; or a smooth.

    Its coefficients' names are its `pieces`, with a level in brackets between each two.
    """

    pieces: tuple[str, ...]
    categories: tuple[str, ...] = ()  # columns of X
    steps: list[Step] = field(default_factory=list)  # that compute the number
    numbers: tuple[str, ...] = ()  # the labels of that number's factors
    role: Literal["fixed", "offset", "smooth", "random"] = "fixed"
    aliases: tuple[str, ...] = ()  # further keys of `prior` that name it
    correlated: str | None = None  # the key that it shares with the effects that it covaries with
    size: int = 0  # of a smooth
    span: tuple[float, ...] = ()  # a smooth's first and last knot
    centre: tuple[float, ...] = ()  # the means of its functions over the first rows

    @property
    def name(self) -> str:
        return "".join(self.pieces)

    @property
    def group(self) -> str:
        return ":".join(self.categories)

    @property
    def effect(self) -> str:
        """What its levels multiply."""
        return ":".join(self.numbers) or "intercept"

    @property
    def columns(self) -> list[str]:
        """All that it reads of X."""
        return [*self.categories, *columns_in(self.steps), *columns_in(self.steps, "indicator")]


@dataclass(frozen=True, kw_only=True)
class Formula:
    """A formula, as the first training rows made it out."""

    text: str
    response: str | None
    intercept: bool
    terms: list[Definition]
    inputs: list[str]  # the names of all X's columns, which are x0, x1 and so on unless `named`
    named: bool
    # Those of each category that is crossed with another, or that has a random slope.
    levels: dict[str, list[Any]] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        """Those of X that it reads."""
        return list(dict.fromkeys(name for term in self.terms for name in term.columns))

    @cached_property
    def numeric(self) -> list[str]:
        """Those that it reads as numbers."""
        return list(dict.fromkeys(name for term in self.terms for name in columns_in(term.steps)))


def fixed_term(variables: Sequence[Variable]) -> Definition:
    first = variables[0]
    if first.kind in ("offset", "smooth"):
        role: Any = first.kind
        inner = first.label.removeprefix("s(")[:-1]
        return Definition(
            pieces=(first.label,),
            steps=list(first.steps),
            numbers=(inner,) * bool(first.size),
            role=role,
            size=first.size,
        )
    pieces = [""]
    for k, variable in enumerate(variables):
        pieces[-1] += ":" * bool(k) + variable.label
        pieces += [""] * (variable.kind == "category")
    numbers = [variable for variable in variables if variable.kind != "category"]
    return Definition(
        pieces=tuple(pieces),
        categories=tuple(each.label for each in variables if each.kind == "category"),
        steps=product_of([each.steps for each in numbers]),
        numbers=tuple(each.label for each in numbers),
    )


def random_terms(
    parts: list[RandomPart], cells: Cells, first_levels: Mapping[str, Any]
) -> list[Definition]:
    """A term for each effect. Those of one grouping are side by side, any intercept first.

    `cells` gives the combinations of some categories' levels that the rows have.
    """
    by_group = defaultdict(list)
    for part in parts:
        by_group[frozenset(part.group)].append(part)
    if len(by_group) > MAX_GROUPINGS:
        raise ValueError(
            f"A formula is limited to {MAX_GROUPINGS} groupings; this has {len(by_group):,}."
        )
    terms = []
    for same in by_group.values():
        group = fixed_term(same[0].group)
        same.sort(key=lambda part: () not in part.effects)
        effects = [each for part in same for each in _effects(part, group, cells, first_levels)]
        _require_distinct(effects)
        terms += effects
    return terms


def _effects(
    part: RandomPart, group: Definition, cells: Cells, first_levels: Mapping[str, Any]
) -> Iterator[Definition]:
    """A slope on a category has an effect for each level that is not a reference."""
    slopes = [fixed_term(each) if each else Definition(pieces=("1",)) for each in part.effects]
    whole = "+".join(slope.name for slope in slopes) + "|" + group.name
    for k, slope in enumerate(slopes):
        seen = cells(slope.categories) if slope.categories else [()]
        earlier = [each.categories for each in slopes[:k] if each.numbers == slope.numbers]
        references = set(reference_cells(slope.categories, seen, earlier, first_levels))
        for cell in (cell for place, cell in enumerate(seen) if place not in references):
            (name,) = level_names(slope.pieces, [cell])
            levels = zip(slope.categories, cell, strict=True)
            factors = [[Step("indicator", *level)] for level in levels]
            yield replace(
                group,
                pieces=(f"{name}|{group.pieces[0]}", *group.pieces[1:]),
                steps=product_of(factors + [slope.steps] * bool(slope.steps)),
                numbers=(name,) * bool(cell or slope.steps),
                role="random",
                aliases=(f"{slope.name}|{group.name}", whole),
                correlated=whole if part.correlated else None,
            )


def _require_distinct(effects: list[Definition]) -> None:
    if len(effects) > MAX_EFFECTS:
        raise ValueError(
            f"A grouping is limited to {MAX_EFFECTS} random effects for each level, and "
            f"{effects[0].group!r} has {len(effects):,}. A category before the bar has one for "
            "each of its levels; for one variance in all, write (1 | g/category)."
        )
    names = [effect.name for effect in effects]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"The random effect {repeated[0]!r} is in the formula twice. A slope brings an "
            "intercept with it, unless it is written as (0 + x | g)."
        )
