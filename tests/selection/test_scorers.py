"""What a scorer is shown in cross-validation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import labelled, reference_logistic
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.metrics import fbeta_score, make_scorer, recall_score
from sklearn.model_selection import KFold

from mapreg import MAPLogisticRegressionCV, linear_model

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:The best score is at the edge")
rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3))
y = X @ [1.0, -2.0, 0.5] + 0.3 * rng.normal(size=120)
labels = (y + rng.normal(size=120) > 0).astype(int)
COLUMNS = ["a", "b", "c"]
FRAME = pd.DataFrame(X, columns=COLUMNS)


def check_fold_scores(X, codes, labels, scoring, n_folds, class_weight=None):
    """Every training set has every class, so both scores are defined on every test set."""
    scales, expected = [0.1, 1, 10], []
    for train, test in KFold(n_folds).split(X):
        truth = np.eye(len(labels))[codes[test]]
        for scale in scales:
            fit = reference_logistic(scale**2, class_weight=class_weight)
            shares = fit.fit(X[train], np.array(labels)[codes[train]]).predict_proba(X[test])
            losses = {
                "neg_brier_score": (shares - truth) ** 2 / (2 if len(labels) == 2 else 1),
                "neg_log_loss": -truth * np.log(shares),
            }
            expected.append(-losses[scoring].sum(axis=1).mean())
    model = MAPLogisticRegressionCV(
        prior_scales=scales, cv=KFold(n_folds), scoring=scoring, class_weight=class_weight
    )
    found = model.fit(X, np.array(labels)[codes]).cv_scores_
    assert found.ravel() == pytest.approx(expected, rel=1e-3)


def test_a_scorer_serves_a_test_fold_that_lacks_a_class():
    X, codes = labelled(60, 3)
    codes[[0, 25]] = 2
    check_fold_scores(X, codes, [0, 1, 2], "neg_brier_score", n_folds=3)


def test_the_brier_score_of_a_fold_of_one_class_is_not_inverted():
    X, codes = labelled(60, 3)
    codes[:20] = 0
    check_fold_scores(X, codes, [1, 2], "neg_brier_score", n_folds=3)


@pytest.mark.parametrize("scoring", ["neg_brier_score", "f1", "average_precision"])
@pytest.mark.parametrize("cv", [3, None])
@pytest.mark.parametrize("wrap", [np.asarray, pd.Series])
def test_a_named_scorer_takes_text_labels(scoring, cv, wrap):
    model = MAPLogisticRegressionCV(prior_scales=[0.1, 1, 10], cv=cv, scoring=scoring)
    expected = clone(model).fit(X, labels).cv_scores_
    assert_allclose(model.fit(X, wrap(np.array(["no", "yes"])[labels])).cv_scores_, expected)


def test_ridge_cv_gives_its_scorer_the_data_frame_as_scikit_learn_does():
    def error_where_a_is_positive(model, X, y):
        return -np.mean((model.predict(X) - y)[X["a"] > 0] ** 2)

    ours, theirs = (
        kind(cv=3, scoring=error_where_a_is_positive).fit(FRAME, pd.Series(y))
        for kind in (linear_model.RidgeCV, RidgeCV)
    )
    assert (ours.alpha_, ours.best_score_) == pytest.approx((theirs.alpha_, theirs.best_score_))


@pytest.mark.parametrize("estimator", [MAPLogisticRegressionCV, linear_model.LogisticRegressionCV])
@pytest.mark.parametrize("classes", [[1, 2], [-1, 1], ["kept", "lost"]])
@pytest.mark.parametrize("scoring", ["recall", make_scorer(fbeta_score, beta=2)])
def test_the_second_class_is_positive_unless_the_scorer_says(estimator, classes, scoring):
    def scores(y, scoring):
        grid = {"Cs" if hasattr(estimator(), "Cs") else "prior_scales": [0.03, 1]}
        model = estimator(cv=KFold(3), scoring=scoring, **grid).fit(X, y)
        return model.cv_scores_ if "prior_scales" in grid else next(iter(model.scores_.values()))

    named = np.array(classes)[labels]
    assert_allclose(scores(named, scoring), scores(labels, scoring))
    of_first = make_scorer(recall_score, pos_label=classes[0])
    assert_allclose(scores(named, of_first), scores(1 - labels, "recall"))
