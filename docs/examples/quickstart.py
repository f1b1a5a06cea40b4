"""Choose a prior's scale by cross-validation on the diabetes data, beside Ridge and Lasso."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from mapreg import MAPLinearRegression, prior_scale_grid

X, y = load_diabetes(return_X_y=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

candidates = {
    "mapreg, Gaussian prior": (MAPLinearRegression("gaussian"), "prior_scale", None),
    "scikit-learn Ridge": (Ridge(), "alpha", np.geomspace(0.3, 3000, 20)),
    "mapreg, Laplace prior": (MAPLinearRegression("laplace"), "prior_scale", None),
    "scikit-learn Lasso": (Lasso(), "alpha", np.geomspace(0.1, 10, 20)),
}

print(f"{'model':<24}{'chosen':<20}{'test R^2':>9}{'non-zeros':>11}")
for name, (model, parameter, grid) in candidates.items():
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)])
    if grid is None:
        # After scaling, a scale of 10 says that a column's standard deviation moves y by about 10.
        grid = prior_scale_grid(pipeline, X_train, y_train)
    search = GridSearchCV(pipeline, {f"model__{parameter}": grid}).fit(X_train, y_train)
    best = search.best_estimator_["model"]
    chosen = f"{parameter}={getattr(best, parameter):.3g}"
    score, non_zeros = search.score(X_test, y_test), np.count_nonzero(best.coef_)
    print(f"{name:<24}{chosen:<20}{score:>9.3f}{non_zeros:>11}")
