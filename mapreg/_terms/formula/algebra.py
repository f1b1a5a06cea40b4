"""Expand a formula's operators into a list of terms, in the order that R gives them."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from mapreg._terms.expressions import Step
from mapreg._terms.formula.parser import Node, Syntax, Variable, has_intercept
from mapreg._terms.formula.tokens import fault

MAX_TERMS = 100_000
MAX_WORK = 5_000_000  # variables written down while terms are expanded, which takes about a second


class RandomPart(NamedTuple):
    """One `(effects | group)`. The empty product stands for an intercept."""

    effects: tuple[tuple[Variable, ...], ...]
    group: tuple[Variable, ...]
    correlated: bool


class Expanded(NamedTuple):
    """A product's variables are in the order of their first mention, as in R's labels."""

    products: list[tuple[Variable, ...]]
    random: list[RandomPart]


# Each term is the set of its variables' numbers. A dict is a set that keeps its order.
Terms: TypeAlias = dict[frozenset[int], None]


def expanded(syntax: Syntax, others: list[str], categories: Collection[str]) -> Expanded:
    """A dot stands for the `others`. The bare name of one of the `categories` is a category."""
    return _Algebra(syntax.text, others, categories, [MAX_WORK]).expand(syntax.right)


class _Algebra:
    def __init__(
        self, text: str, others: list[str], categories: Collection[str] | None, budget: list[int]
    ) -> None:
        """With `categories` as None, every column is one."""
        self.text = text
        self.others = others
        self.categories = categories
        self.budget = budget  # which the sides of a random effect share
        self.numbers: dict[object, int] = {}
        self.variables: list[Variable | RandomPart] = []
        self.solitary: set[int] = set()  # the variables that cannot interact

    def expand(self, total: Node) -> Expanded:
        found = Expanded([], [])
        for term in sorted(self.summed(total, top=True), key=len):
            variables = [self.variables[number] for number in sorted(term)]
            found.random.extend(each for each in variables if isinstance(each, RandomPart))
            if product := tuple(each for each in variables if isinstance(each, Variable)):
                found.products.append(product)
        return found

    def terms(self, node: Node) -> Terms:
        if node.variable:
            return self.single(node.variable)
        if node.kind == ".":
            self.spend(len(self.others), node)
            columns = (Variable("column", name, (Step("column", name),)) for name in self.others)
            return {term: None for column in columns for term in self.single(column)}
        if node.kind in ("0", "1"):
            message = "An intercept can only be added to the terms or taken from them."
            raise fault(self.text, node.place, message)
        if node.kind in ("|", "||"):
            return {term: None for part in self.random(node) for term in self.single(part)}
        if node.kind == "sum":
            return self.summed(node)
        return self.raised(node) if node.kind == "power" else self.multiplied(node)

    def single(self, variable: Variable | RandomPart) -> Terms:
        key: object = variable
        if isinstance(variable, Variable):
            is_level = self.categories is None or variable.label in self.categories
            if variable.kind == "column" and is_level:
                variable = variable._replace(kind="category")
            key = variable._replace(label="")  # so that spaces make no difference
        number = self.numbers.setdefault(key, len(self.variables))
        if number == len(self.variables):
            self.variables.append(variable)
        if isinstance(variable, RandomPart) or variable.kind in ("offset", "smooth"):
            self.solitary.add(number)
        return {frozenset([number]): None}

    def summed(self, node: Node, top: bool = False) -> Terms:
        total: Terms = {}
        for sign, operand in zip(node.operators, node.operands, strict=True):
            if top and operand.kind in ("0", "1"):
                continue
            for term in (terms := self.terms(operand)):
                if sign == "+":
                    total[term] = None
                else:
                    total.pop(term, None)
            self.spend(len(terms), node, len(total))
        return total

    def multiplied(self, node: Node) -> Terms:
        left = self.terms(node.operands[0])
        for symbol, operand in zip(node.operators[1:], node.operands[1:], strict=True):
            right = self.terms(operand)
            outer = [frozenset().union(*left)] if symbol == "/" else left
            crossed = self.crossed(outer, right, operand)
            left = crossed if symbol == ":" else left | (right if symbol == "*" else {}) | crossed
            self.spend(len(left), node, len(left))
        return left

    def raised(self, node: Node) -> Terms:
        total = base = self.terms(node.operands[0])
        for _ in range(min(node.power, len(base)) - 1):
            total = self.crossed(base, total, node)
        return total

    def crossed(self, left: Collection[frozenset[int]], right: Terms, node: Node) -> Terms:
        work = len(right) * sum(map(len, left)) + len(left) * sum(map(len, right))
        self.spend(work, node, len(left) * len(right) // 10)
        if self.solitary & frozenset().union(*left, *right):
            message = "A smooth, an offset or a random effect cannot be part of an interaction."
            raise fault(self.text, node.place, message)
        terms = dict.fromkeys(one | other for one in left for other in right)
        self.spend(0, node, len(terms))
        return terms

    def spend(self, work: int, node: Node, n_terms: int = 0) -> None:
        self.budget[0] -= work
        if n_terms > MAX_TERMS or self.budget[0] < 0:
            message = (
                f"This expands to too much: a formula is limited to {MAX_TERMS:,} terms, and fewer "
                "if they are long. Use fewer interactions, or ones of a lower order."
            )
            raise fault(self.text, node.place, message)

    def random(self, node: Node) -> Iterable[RandomPart]:
        left, right = node.operands
        slopes, nested = _Algebra(self.text, self.others, self.categories, self.budget).expand(left)
        groups, inner = _Algebra(self.text, self.others, None, self.budget).expand(right)
        effects = ((),) * has_intercept(left) + tuple(slopes)
        kinds = {variable.kind for product in slopes for variable in product}
        if nested or not effects or kinds & {"offset", "smooth"}:
            message = "Before the bar come an intercept, slopes or both, and nothing else."
            raise fault(self.text, left.place, message)
        kinds = {variable.kind for product in groups for variable in product}
        if inner or kinds != {"category"} or {"0", "1"} & {each.kind for each in right.operands}:
            message = "After the bar comes a grouping column, or several as in g/h or g:h."
            raise fault(self.text, right.place, message)
        self.spend(len(groups) * len(effects), node, len(groups) * len(effects))
        return (RandomPart(effects, group, node.kind == "|") for group in groups)
