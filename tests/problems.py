"""Small seeded problems that several files share."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression


def labelled(n_rows, n_columns, n_classes=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    scores = X @ rng.normal(size=(n_columns, n_classes))
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def problem(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, X[:, :3] @ [1.0, -1.0, 0.5] + rng.logistic(size=n)


def reference_logistic(C=np.inf, **options):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12, **options)


def target_for(model, y):
    return (y > 0, {"classes": [False, True]}) if is_classifier(model) else (y, {})
