"""What a formula's text gives: terms, or a ValueError that shows the place."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mapreg import MAPLinearRegression, MLELinearRegression
from mapreg._terms.formula.algebra import expanded
from mapreg._terms.formula.definitions import fixed_term
from mapreg._terms.formula.parser import syntax_of

X = np.random.default_rng(0).uniform(1, 2, (40, 4))
X[:, 3] = np.arange(40) % 5
Y = np.random.default_rng(1).normal(size=40)
PIECES = [
    *[
        "x0",
        "x1",
        "x2",
        "x3",
        "y",
        ".",
        "0",
        "1",
        "2",
        "0.5",
        "1e999",
        "+",
        "-",
        "*",
        "/",
        ":",
        "^",
        "**",
        "(",
        ")",
        "(",
        ")",
        "|",
        "||",
        "~",
        ",",
        "=",
        "k",
        "`",
        "`x1`",
        "\\",
        "é",
    ],
    *["log(", "I(", "C(", "s(", "offset(", "exp(", " ", "(1 | x3)", "s(x0, k=5)"],
]


def labels(text, others="abcd"):
    products = expanded(syntax_of(text), list(others), ()).products
    return " ".join(fixed_term(product).name for product in products)


@pytest.mark.parametrize(
    ("text", "expected"),  # attr(terms(~ text), "term.labels") in R
    [
        ("a * b * c", "a b c a:b a:c b:c a:b:c"),
        ("b:a + a", "a b:a"),
        ("a + b:a", "a a:b"),
        ("a / b / c", "a a:b a:b:c"),
        ("a / (b + c)", "a a:b a:c"),
        ("(a + b) / c", "a b a:b:c"),
        ("a * b / c", "a b a:b a:b:c"),
        ("(a + b + c)^2 - a:c", "a b c a:b b:c"),
        ("(a + b):(c + d)", "a:c a:d b:c b:d"),
        ("a:a + a", "a"),
        ("- a + a + b - (b + c)", "a"),
        (".^2 - d:.", "a b c a:b a:c b:c"),
        ("log(a) + log( a ) * b", "log(a) b log(a):b"),
    ],
)
def test_operators_expand_as_in_r(text, expected):
    assert labels(text) == expected


@pytest.mark.parametrize(
    ("text", "intercept"),
    [("a", True), ("a - 1", False), ("0 + a", False), ("-1 + a + 1", True), ("a - 0", True)],
)
def test_the_last_word_on_the_intercept_counts(text, intercept):
    assert syntax_of(text).intercept is intercept


@pytest.mark.parametrize(
    "arithmetic", ["-x0**2", "2**-x0**0.5", "x0 - x1 - x2", "x0 / x1 * x2", "1 + x0 * -(x1 - 3)"]
)
def test_arithmetic_binds_as_in_python(arithmetic):
    y = eval(arithmetic, dict(zip(["x0", "x1", "x2"], X.T, strict=False)))
    model = MLELinearRegression(formula=f"0 + I({arithmetic})").fit(X, y)
    assert_allclose(model.coef_, 1)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text(max_size=20))
@example("")
@example("s(1)")
@example("(1|.)")
@example("(.|x3)")
def test_any_text_gives_a_model_or_a_value_error(text):
    try:
        model = MAPLinearRegression(formula=text).fit(X, Y)
    except ValueError as error:
        message = str(error)
        assert any(word in message for word in ("^", "formula", "term", "smooth", "effect"))
    else:
        assert np.isfinite(model.predict(X)).all()


@pytest.mark.parametrize(
    ("text", "message", "rest"),  # the text from the caret on
    [
        ("x0 + + x1", "needs a term", "+ x1"),
        ("x0 + X1", "Did you mean 'x1'|are x0 to x3", "X1"),
        ("x0 + x1^2", r"I\(x\*\*2\)", "^2"),
        ("x0 + 1 | x3", "goes in parentheses", "| x3"),
        ("log(y) ~ x0", "bare name", "log(y) ~ x0"),
        ("x0 ~ x1 + log(x0)", "both sides", "x0)"),
        ("x1:s(x0)", "cannot be part of an interaction", "s(x0)"),
        ("s(x0, k=2)", "from 4 to 500", "2)"),
        ("s(x0, x1)", "one number and k", "x1)"),
        ("(0 | x3)", "Before the bar", "0 | x3)"),
        ("(1 | log(x3))", "After the bar", "log(x3))"),
        ("x0 + x1['a']", "no meaning", "['a']"),
    ],
)
def test_an_error_points_at_its_place(text, message, rest):
    with pytest.raises(ValueError, match=message) as caught:
        MLELinearRegression(formula=text).fit(X, Y)
    *_, shown, caret = str(caught.value).splitlines()
    assert shown[caret.index("^") :] == rest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + " * 300_000 + "a", "1,000,000 characters"),
        ("(" * 5000 + "a" + ")" * 5000, "50 levels"),
        ("I(" + "-" * 5000 + "a)", "50 levels"),
        (" * ".join(f"v{j}" for j in range(60)), "100,000 terms"),
        (".^30", "100,000 terms"),
    ],
    ids=range(5),
)
def test_past_a_limit_a_formula_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        labels(text, [f"v{j}" for j in range(200)])


def test_long_formulas_within_the_limits_are_read():
    names = [f"v{j}" for j in range(5000)]
    assert labels(" + ".join(names)).split() == names
    assert len(labels(".^2", names[:300]).split()) == 300 * 301 // 2


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="a level for every row") as caught:
        MAPLinearRegression(formula="x1 + (1 | x0)").fit(X, Y)
    assert {each.filename for each in caught} == {__file__}
