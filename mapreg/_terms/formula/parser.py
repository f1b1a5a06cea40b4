"""Read a formula's text into a tree, by recursive descent. The operators bind as they do in R.

    formula      [[column] "~"] sum
    sum          ["+" | "-"] product {("+" | "-") product}
    product      interaction {("*" | "/") interaction}
    interaction  power {":" power}
    power        atom ["^" whole number]
    atom         "0" | "1" | "." | column | call | "(" sum [("|" | "||") sum] ")"

Inside a call, the operators are those of arithmetic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from mapreg._terms.expressions import FUNCTIONS, Step
from mapreg._terms.formula.tokens import Token, fault, tokens_of

MAX_DEPTH = 50
SMOOTH_SIZE = 20
SMOOTH_SIZES = range(4, 501)
COLUMN = "name", "quoted"
CALLS = *FUNCTIONS, "C", "offset", "s"
TRANSLATIONS = {"factor": "C(g)", "poly": "x + I(x**2)", "ns": "s(x)", "bs": "s(x)", "ln": "log(x)"}


class Variable(NamedTuple):
    """A bare "column", a "category", a computed "number", an "offset" or a "smooth"."""

    kind: str
    label: str
    steps: tuple[Step, ...]
    size: int = 0  # of a smooth


class Node(NamedTuple):
    """`operators[k]` joins `operands[k]` to those before it."""

    kind: str  # "sum", "product", "power", "|", "||", "0", "1", "." or "variable"
    place: int
    operands: tuple["Node", ...] = ()
    operators: tuple[str, ...] = ()
    variable: Variable | None = None
    power: int = 0


class Syntax(NamedTuple):
    text: str
    response: str | None
    right: Node
    columns: dict[str, int]  # those named on the right, each with its first place in the text
    codes: frozenset[str]  # those that C() says are categories
    has_dot: bool

    @property
    def intercept(self) -> bool:
        return has_intercept(self.right)


def has_intercept(total: Node) -> bool:
    """The last 0 or 1 in a sum decides."""
    signs = zip(total.operators, total.operands, strict=True)
    said = [(sign == "+") == (node.kind == "1") for sign, node in signs if node.kind in ("0", "1")]
    return said[-1] if said else True


def syntax_of(formula: object) -> Syntax:
    if not isinstance(formula, str):
        raise ValueError(f"formula must be None, or text such as 'y ~ a * b'; got {formula!r}.")
    return _parsed(formula)


@lru_cache(maxsize=32)
def _parsed(formula: str) -> Syntax:
    return _Parser(formula).formula()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokens_of(text)
        self.position = 0
        self.depth = 0
        self.columns: dict[str, int] = {}
        self.codes: set[str] = set()

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def take(self, *kinds: str) -> Token | None:
        if self.next.kind not in kinds:
            return None
        self.position += 1
        return self.tokens[self.position - 1]

    def expect(self, wanted: str, *kinds: str) -> Token:
        if token := self.take(*kinds):
            return token
        kind, text, start, _ = self.next
        found = "the formula ends" if kind == "end" else f"it has {text[:30]!r}"
        advice = ""
        if kind in ("|", "||"):
            advice = " A random effect goes in parentheses, as in (1 | group)."
        elif kind in (*COLUMN, "number") and self.tokens[self.position - 1].kind != ")":
            advice = " If this is part of a column's name, put the name in backticks."
        raise fault(self.text, start, f"The formula needs {wanted} here, but {found}.{advice}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            message = f"A formula is limited to {MAX_DEPTH} levels of nesting."
            raise fault(self.text, self.next.start, message)
        yield
        self.depth -= 1

    def formula(self) -> Syntax:
        response = None
        if any(token.kind == "~" for token in self.tokens) and not self.take("~"):
            name = self.take(*COLUMN)
            if not (name and self.take("~")):
                raise fault(
                    self.text,
                    self.tokens[0].start,
                    "The left side of a formula is the bare name of y's column, in backticks if "
                    "it is an odd one. For anything else, compute y and pass it to fit. For "
                    "cbind(), give MAPRegression('binomial') shares, and trials as sample_weight. "
                    "For Surv(), y is a frame of a boolean event and a time.",
                )
            response = name.text
        right = self.sum()
        self.expect("an operator", "end")
        has_dot = any(token.kind == "." for token in self.tokens)
        return Syntax(self.text, response, right, self.columns, frozenset(self.codes), has_dot)

    def sum(self) -> Node:
        place = self.next.start
        sign = self.take("+", "-")
        operators, operands = [sign.kind if sign else "+"], [self.product()]
        while sign := self.take("+", "-"):
            operators.append(sign.kind)
            operands.append(self.product())
        return Node("sum", place, tuple(operands), tuple(operators))

    def product(self) -> Node:
        return self.chain(lambda: self.chain(self.power, ":"), "*", "/")

    def chain(self, operand: Callable[[], Node], *symbols: str) -> Node:
        operators, operands = [""], [operand()]
        while symbol := self.take(*symbols):
            operators.append(symbol.kind)
            operands.append(operand())
        first = operands[0]
        if len(operands) == 1:
            return first
        return Node("product", first.place, tuple(operands), tuple(operators))

    def power(self) -> Node:
        base = self.atom()
        if not (symbol := self.take("^", "**")):
            return base
        if base.kind == "variable":
            message = "Outside a call this crosses terms, as in (a + b)^2. A square is I(x**2)."
            raise fault(self.text, symbol.start, message)
        return Node("power", base.place, (base,), power=self.whole_number(range(1, 101), "A power"))

    def whole_number(self, allowed: range, subject: str) -> int:
        token = self.expect("a whole number", "number")
        if not (float(token.text).is_integer() and int(float(token.text)) in allowed):
            message = f"{subject} must be a whole number from {allowed[0]} to {allowed[-1]}."
            raise fault(self.text, token.start, message)
        return int(float(token.text))

    def atom(self) -> Node:
        token = self.expect("a term", *COLUMN, "number", ".", "(")
        if token.kind == "(":
            with self.nested():
                node = self.sum()
                if bar := self.take("|", "||"):
                    node = Node(bar.kind, token.start, (node, self.sum()))
            self.expect("an operator or a closing parenthesis", ")")
            return node
        if token.kind == "number" and token.text not in ("0", "1"):
            message = (
                "The only numbers among the terms are 1 for an intercept and 0 for none. Put "
                "arithmetic in I(), and a column's name that begins with a digit in backticks."
            )
            raise fault(self.text, token.start, message)
        if token.kind not in COLUMN:
            return Node(token.text, token.start)
        if token.kind == "name" and self.next.kind == "(":
            return Node("variable", token.start, variable=self.call(token))
        variable = Variable("column", token.text, (self.column(token),))
        return Node("variable", token.start, variable=variable)

    def column(self, token: Token) -> Step:
        self.columns.setdefault(token.text, token.start)
        return Step("column", token.text)

    def call(self, name: Token) -> Variable:
        if name.text not in ("C", "offset", "s"):
            steps = self.function(name)
            return Variable("number", self.written_since(name), tuple(steps))
        self.take("(")
        first = self.next
        if name.text == "C":
            column = self.column(self.expect("a column's name", *COLUMN))
            variable = Variable("category", first.text, (column,))
            self.codes.add(first.text)
        else:
            steps = self.arithmetic()
            is_bare = len(steps) == 1 and first.kind in COLUMN
            inner = first.text if is_bare else self.written_since(first)
            size = self.smooth_size() if name.text == "s" else 0
            kind = "smooth" if size else "offset"
            variable = Variable(kind, f"{name.text}({inner})", tuple(steps), size)
        self.expect("a closing parenthesis", ")")
        return (
            variable._replace(label=self.written_since(name)) if name.text == "offset" else variable
        )

    def smooth_size(self) -> int:
        if not self.take(","):
            return SMOOTH_SIZE
        place = self.next.start
        if not (self.next.text == "k" and self.take("name") and self.take("=")):
            raise fault(self.text, place, "A smooth takes one number and k, as in s(x, k=10).")
        return self.whole_number(SMOOTH_SIZES, "k")

    def written_since(self, first: Token) -> str:
        return self.text[first.start : self.tokens[self.position - 1].stop]

    def function(self, name: Token) -> list[Step]:
        if name.text in CALLS and name.text not in FUNCTIONS:
            message = f"{name.text}() is a term of its own, and cannot be part of a calculation."
            raise fault(self.text, name.start, message)
        if name.text not in FUNCTIONS:
            message = f"A formula has no function {name.text!r}. {_instead_of(name.text)}"
            raise fault(self.text, name.start, message)
        self.take("(")
        steps = self.arithmetic()
        self.expect("an operator or a closing parenthesis", ")")
        return [*steps, Step(name.text)]

    def arithmetic(self) -> list[Step]:
        return self.operations(lambda: self.operations(self.signed, "*", "/"), "+", "-")

    def operations(self, operand: Callable[[], list[Step]], *symbols: str) -> list[Step]:
        steps = operand()
        while symbol := self.take(*symbols):
            steps += [*operand(), Step(symbol.kind)]
        return steps

    def signed(self) -> list[Step]:
        """A power binds more tightly than a sign before it, and groups from the right."""
        with self.nested():
            if sign := self.take("+", "-"):
                return [Step("number", value=0.0), *self.signed(), Step(sign.kind)]
            base = self.operand()
            return [*base, *self.signed(), Step("**")] if self.take("**", "^") else base

    def operand(self) -> list[Step]:
        token = self.expect("a number or a column", *COLUMN, "number", "(")
        if token.kind == "number":
            return [Step("number", value=float(token.text))]
        if token.kind == "(":
            steps = self.arithmetic()
            self.expect("an operator or a closing parenthesis", ")")
            return steps
        is_call = token.kind == "name" and self.next.kind == "("
        return self.function(token) if is_call else [self.column(token)]


def _instead_of(function: str) -> str:
    last = function.rpartition(".")[2]
    if known := TRANSLATIONS.get(last, f"{last}(x)" if last in FUNCTIONS else None):
        return f"Write {known}."
    return f"It knows {', '.join(CALLS)}. Compute anything else as a column of X."
