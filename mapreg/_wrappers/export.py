"""A fitted model as plain scikit-learn objects, which load without mapreg."""

import io
import pickle
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from scipy.special import expit, logit
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.feature_selection import SelectFromModel
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import check_is_fitted

from mapreg._estimators.attributes import columns_of, dense_coef
from mapreg._estimators.base import MAPEstimator
from mapreg._estimators.prediction import DevianceRegressor
from mapreg._likelihoods import Family, Gamma, Likelihood, Tweedie
from mapreg._likelihoods.density import name_of
from mapreg._snapshot import snapshot
from mapreg._terms.columns import listing
from mapreg._typing import Array
from mapreg._wrappers.exported_terms import number_coder, probe_table, require_lone_category
from mapreg._wrappers.intervals import inner_model
from mapreg.linear_model._base import DropIn

PROBES = np.linspace(-20, 20, 41)  # scores at which a likelihood's mean tells its link
LINKS: dict[str, Any] = {
    "identity": (float, np.asarray),
    "log": (np.log, np.exp),
    "logit": (logit, expit),
}
FILLER = "(a missing value)"  # the text that an export puts in its place
WRAPPERS = (
    TransformedTargetRegressor
    | SelectFromModel
    | TunedThresholdClassifierCV
    | FixedThresholdClassifier
)


def to_sklearn(model: Any) -> Any:
    """Export a fitted model as scikit-learn objects that make the same predictions.

    They load without mapreg, and skl2onnx converts them. They are for prediction: they keep no
    posterior, and to fit them again would not use the priors.

    Parameters
    ----------
    model : estimator, Pipeline or fitted search
        A fitted regression or classifier of `mapreg`, or any nesting of these wrappers with one.
        A search gives its best model.

    Returns
    -------
    estimator or Pipeline
        Category columns or a formula make it a Pipeline that begins with an encoder. A level that
        training did not see is refused as the model refuses it, or else predicted as the model
        predicts it, with a warning unless ``handle_unknown="ignore"``. Under a logit link
        scikit-learn cannot average over a random effect, so its new levels are refused unless they
        are ignored.

    Raises
    ------
    ValueError
        If scikit-learn has no equivalent, as for a probit link, three ordered classes or a zero
        part with columns. A survival model's export predicts its risk alone. Of a formula's terms,
        it exports columns, categories, random intercepts, and a smooth, an offset or one function
        of a column.

    Examples
    --------
    >>> from mapreg import MAPRegression, to_sklearn
    >>> to_sklearn(MAPRegression("poisson").fit([[0], [1], [2]], [1, 2, 5]))
    PoissonRegressor()
    """
    if isinstance(model, MAPEstimator | DropIn):
        return _exported(snapshot(model))
    if isinstance(model, Pipeline):
        steps = (step for step in model.steps if step[1] not in ("passthrough", None))
        return Pipeline([(name, to_sklearn(step)) for name, step in steps])
    if isinstance(model, WRAPPERS):
        return _with_exported_part(model)
    if (inner := inner_model(model)) is not None:
        return to_sklearn(inner)
    _Inspector(type(model).__name__).dump(model)
    return deepcopy(model)


def _with_exported_part(model: Any) -> Any:
    check_is_fitted(model)
    name = "regressor" if isinstance(model, TransformedTargetRegressor) else "estimator"
    plain = copy(model)
    part = to_sklearn(getattr(model, f"{name}_", getattr(model, name)))
    setattr(plain, f"{name}_", part)
    setattr(plain, name, part)
    if isinstance(model, SelectFromModel):
        # Its importances and threshold depend on the class of its estimator, so store its choice.
        part.selected_ = model.get_support().astype(float)
        plain.set_params(importance_getter="selected_", threshold=0.5, max_features=None)
    _Inspector(type(model).__name__).dump(plain)
    return deepcopy(plain)


class _Inspector(pickle.Pickler):
    """Refuses an object whose pickle would need mapreg."""

    def __init__(self, name: str) -> None:
        super().__init__(io.BytesIO())
        self.name = name

    def persistent_id(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__.partition(".")[0] == "mapreg" or isinstance(value, Likelihood):
            reason = f", because it holds a {kind.__name__}" * (kind.__name__ != self.name)
            raise ValueError(
                f"This {self.name} has no equivalent in scikit-learn{reason}. to_sklearn takes a "
                "regression or a classifier, alone, in a Pipeline or in a search."
            )
        # A function is saved by its name, which a lambda lacks; neither holds a model.
        return "" if callable(value) and hasattr(value, "__code__") else None


def _exported(model: Any) -> Any:
    check_is_fitted(model, "coef_")
    _, slope, shift = _link(model)
    coef = slope * dense_coef(model)
    intercept = np.array(slope * model.intercept_ + shift)
    columns = columns_of(model)
    if not columns.encodes:
        plain = _predictor(model, coef, intercept[()])
        if columns.names is not None:
            plain.feature_names_in_ = columns.names.copy()
        return plain
    if not columns.count:
        raise ValueError("A model with only an intercept has no equivalent in scikit-learn.")
    others = [j for j in range(columns.count) if j not in columns.levels]
    coders = {j: number_coder(columns.definition(j)) for j in others}
    numbers = [j for j in others if coders[j] is None]
    parts = [coef[..., columns.coefficients(numbers)]]
    steps = [("numbers", "passthrough", numbers)]
    for column in (j for j in others if coders[j] is not None):
        parts.append(coef[..., columns.coefficients([column])])
        steps.append((f"term_{column}", coders[column], [column]))
        if centre := columns.definition(column).centre:
            intercept = intercept - parts[-1] @ centre
    for column in columns.levels:
        require_lone_category(columns.definition(column))
        coder, places = _coder(model, column)
        levels = coef[..., columns.coefficients([column])[places]]
        if _takes_new_levels(model, column):  # a new level gets no column, so it is the baseline
            baseline, variance = model._new_level(column)[:, : len(np.atleast_2d(coef))]
            baseline = slope * baseline
            if model._averages(column) and _link(model).name == "log":  # the mean of a lognormal
                baseline = baseline + variance / 2
            levels = levels - (baseline[:, None] if coef.ndim == 2 else baseline)
            intercept = intercept + baseline.squeeze()
        parts.append(levels)
        steps.append((f"levels_{column}", coder, [column]))
    coef = np.concatenate(parts, axis=-1)
    encoder = _encoder(model, steps, coef, intercept)
    return Pipeline([("encoder", encoder), ("model", _predictor(model, coef, intercept[()]))])


def _takes_new_levels(model: MAPEstimator, column: int) -> bool:
    policy = model.handle_unknown
    if model._averages(column) and _link(model).name == "logit":
        return False
    return policy == "ignore" or (policy == "auto" and column in model._unseen_)


class _Link(NamedTuple):
    """One of scikit-learn's, under which a model's mean is `slope * score + shift`."""

    name: str
    slope: int = 1
    shift: float = 0.0


def _link(model: MAPEstimator | DropIn) -> _Link:
    """The link that its mean shows, where no score but the first varies."""
    if "likelihood_" not in vars(model):
        if not isinstance(model, DevianceRegressor):
            return _Link("logit" if is_classifier(model) else "identity")
        return _link_of(model._fitted_likelihood(), np.zeros((0, 1)))
    return _link_of(model._fitted_likelihood(), vars(model).get("_others_", np.zeros((0, 1))))


def _link_of(family: Family, others: Array) -> _Link:
    def means(scores: Array) -> Array:
        return family.expected_value(np.vstack([scores, np.outer(others[:, 0], 0 * scores + 1)]))

    centre = 0.0 if family.predictors[0].intercept else others[:, 0].sum()  # at a threshold
    if not others[:, 1:].any() and means(PROBES).ndim == 1:
        for name, (forward, inverse) in LINKS.items():
            with np.errstate(all="ignore"):
                shift = forward(means(np.array([centre]))[0])
            for slope in 1, -1:
                if np.allclose(
                    means(centre + PROBES), inverse(shift + slope * PROBES), 1e-12, 1e-15
                ):
                    return _Link(name, slope, float(shift - slope * centre))
    raise ValueError(
        f"This {name_of(family)} has no equivalent in scikit-learn, whose models have one linear "
        "predictor and the identity, the log or the logit as their link."
    )


def _coder(model: MAPEstimator, column: int) -> tuple[Any, Array]:
    """The encoder of a category, and for each of its columns the place of its level."""
    columns = columns_of(model)
    levels = columns.levels[column]
    known = [level for level in levels if level is not None]
    if len({isinstance(level, str) for level in known}) > 1:
        raise ValueError(
            f"The column {columns.name(column)!r} has no equivalent in scikit-learn, whose "
            "encoder takes no mixture of text and other levels. Make them all text."
        )
    numeric = all(isinstance(level, int | float) for level in known)
    places = np.argsort(known) if numeric else np.arange(len(known))  # OneHotEncoder needs this
    categories = [known[place] for place in places]
    missing: list[Any] = []
    has_missing = len(known) < len(levels)
    imputed = (
        has_missing
        and _library(model) == "pandas"
        and all(isinstance(level, str) for level in known)
    )
    if imputed:  # the encoder cannot hold pandas' NA as a category
        missing = [FILLER]
    elif has_missing:  # the encoder takes None and NaN for two categories
        numeric &= not any(isinstance(level, bool) for level in known)
        missing = [np.nan] if numeric else [None, np.nan]
    # The encoder takes a respelt level for a new one, and may do so with a date or an NA in
    # another dtype. So it warns unless the model ignores new levels and all levels are plain.
    plain = (imputed or not missing) and all(
        isinstance(level, str | int | float) for level in known
    )
    policy = "ignore" if model.handle_unknown == "ignore" and plain else "warn"
    policy = policy if _takes_new_levels(model, column) else "error"
    coder = OneHotEncoder(
        categories=[np.array(categories + missing, dtype=None if numeric else object)],
        handle_unknown=policy,
    )
    places = np.append(places, [len(known)] * len(missing)).astype(int)
    if not imputed:
        return coder, places
    import pandas as pd

    imputer = SimpleImputer(
        missing_values=pd.NA, strategy="constant", fill_value=FILLER, keep_empty_features=True
    )
    return make_pipeline(imputer, coder), places


def _library(model: MAPEstimator) -> Literal["pandas", "polars"] | None:
    """The library of the frames that the export takes. scikit-learn takes no Arrow tables."""
    if not hasattr(model, "feature_names_in_"):
        return None
    return "polars" if vars(model).get("_frame_library_") == "polars" else "pandas"


def _encoder(
    model: MAPEstimator, steps: list[tuple[str, Any, list[Any]]], coef: Array, intercept: Array
) -> ColumnTransformer:
    """Fitted to a table that has every level, on which it must give the model's scores."""
    columns = columns_of(model)
    values, places = probe_table(columns)
    steps = [(name, step, [places[j] for j in chosen]) for name, step, chosen in steps]
    table: Any
    if (library := _library(model)) is None:
        coders = (step for _, step, _ in steps if isinstance(step, OneHotEncoder))
        numeric = all(coder.categories[0].dtype != object for coder in coders)
        table = np.array([*values.values()], dtype=float if numeric else object).T
    else:
        table = nw.from_dict(values, backend=library).to_native()
        names = list(values)
        steps = [(name, step, [names[j] for j in chosen]) for name, step, chosen in steps]
    encoder = ColumnTransformer([step for step in steps if step[2]])
    encoder.set_output(transform="default")  # a frame cannot be sparse
    with suppress(ValueError, TypeError):
        found = (encoder.fit_transform(table) @ coef.T + intercept).astype(float)
        _, slope, shift = _link(model)
        scores = model._scores(table)
        scores = scores[:, 0] if "_others_" in vars(model) else scores
        if np.allclose(found, slope * scores + shift, 1e-9, 1e-9 * abs(coef).max()):
            return encoder
    if not columns.levels:
        raise ValueError("scikit-learn's transformers do not reproduce this formula's terms.")
    raise ValueError(
        f"The levels of {listing(map(columns.name, columns.levels))} have no equivalent in "
        "scikit-learn, whose encoder does not know them all again. Make them text."
    )


def _predictor(model: MAPEstimator | DropIn, coef: Array, intercept: Any) -> Any:
    if not is_classifier(model):
        is_general = isinstance(model, DevianceRegressor)
        likelihood = model._fitted_likelihood() if is_general else None
        plain = _regressor(_link(model).name, vars(model).get("likelihood_") or likelihood)
    elif hasattr(model, "predict_proba"):
        plain = linear_model.LogisticRegression()
        plain.classes_ = model.classes_.copy()
        coef, intercept = np.atleast_2d(coef), np.atleast_1d(intercept)
    else:
        labels = np.eye(len(model.classes_)) if vars(model)["_multilabel_"] else model.classes_
        rows = np.zeros((len(labels), 1))
        labels = sparse.csr_matrix(labels) if vars(model).get("_sparse_labels_") else labels
        plain = linear_model.RidgeClassifier().fit(rows, labels)
    plain.n_features_in_ = coef.shape[-1]
    if isinstance(plain, MLPRegressor):
        plain.coefs_ = [coef[:, None]]
        plain.intercepts_ = [np.array([intercept])]
    else:
        plain.coef_ = coef
        plain.intercept_ = intercept
    return plain


def _regressor(link: str, likelihood: Any) -> Any:
    """One with this link. Some learn their link by a fit, so they get a token one."""
    if link == "identity":
        return linear_model.LinearRegression()
    if link == "log":
        plain = linear_model.PoissonRegressor()
        if isinstance(likelihood, Gamma):
            plain = linear_model.GammaRegressor()
        elif isinstance(likelihood, Tweedie):
            plain = linear_model.TweedieRegressor(power=likelihood.power, link="log")
        return plain.fit([[0.0], [0.0]], [1.0, 1.0])
    # scikit-learn's only regressor with a logistic output is a network, here with no layers.
    plain = MLPRegressor(hidden_layer_sizes=())
    plain.n_layers_ = 2
    plain.n_outputs_ = 1
    plain.out_activation_ = "logistic"
    return plain
