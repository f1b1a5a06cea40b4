"""Where the estimators meet scikit-learn's ensembles, xarray, skops and subclasses."""

import io
import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from problems import reference_logistic
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import LogisticRegression

from mapreg import (
    MAPLinearRegression,
    MAPLogisticRegression,
    linear_model,
)
from mapreg.priors import Gaussian

pd = pytest.importorskip("pandas")
rng = np.random.default_rng(0)
X = rng.normal(size=(120, 3))
y = X @ [1.0, -2.0, 0.5] + 0.3 * rng.normal(size=120)
labels = (y + rng.normal(size=120) > 0).astype(int)
COLUMNS = ["a", "b", "c"]
FRAME = pd.DataFrame(X, columns=COLUMNS)


@pytest.mark.filterwarnings("ignore")
def test_bagging_survives_a_bootstrap_sample_that_misses_a_rare_class():
    """BaggingClassifier passes each sample as weights, so such a class has a weight of zero."""
    rare = np.where(np.arange(120) < 2, 2, labels)
    ours, theirs = (
        BaggingClassifier(model, n_estimators=15, random_state=0).fit(X, rare).predict_proba(X)
        for model in (MAPLogisticRegression(), LogisticRegression())
    )
    assert_allclose(ours, theirs, atol=0.05)


def test_an_xarray_data_array_is_read_as_an_array():
    """A DataArray has Dask's methods even when its values are in memory."""
    xr = pytest.importorskip("xarray")
    labelled = xr.DataArray(X, dims=("time", "feature"))
    model = MAPLinearRegression().fit(labelled, xr.DataArray(y, dims="time"))
    assert_allclose(model.predict(labelled), MAPLinearRegression().fit(X, y).predict(X))


def test_a_subclass_keeps_the_attributes_that_it_sets_before_the_fit():
    class CentredRidge(linear_model.Ridge):
        def fit(self, X, y):
            self.offset_ = y.mean()
            return super().fit(X, y - self.offset_)

        def predict(self, X):
            return super().predict(X) + self.offset_

    assert_allclose(CentredRidge().fit(X, y).predict(X), linear_model.Ridge().fit(X, y).predict(X))


@pytest.mark.parametrize(
    "prior",
    [{range(2): Gaussian(0, 0.1)}, Gaussian(pd.Series({"c": 0.5, "a": 1.0, "b": -2.0}), 0.1)],
    ids=["range_key", "series_mean"],
)
def test_skops_saves_every_documented_form_of_prior(prior):
    skops = pytest.importorskip("skops.io")
    model = MAPLinearRegression(prior).fit(FRAME, y)
    saved = skops.dumps(model)
    opened = skops.loads(saved, trusted=skops.get_untrusted_types(data=saved))
    assert_allclose(opened.predict(FRAME), model.predict(FRAME))
    assert_allclose(sklearn.clone(opened).fit(FRAME, y).coef_, model.coef_)


def test_a_pickle_with_a_metadata_request_names_no_private_module_of_scikit_learn():
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    with sklearn.config_context(enable_metadata_routing=True):
        model = MAPLinearRegression().set_fit_request(sample_weight=True).fit(X, y)
        opened = Recorder(io.BytesIO(pickle.dumps(model))).load()
        assert opened.get_metadata_routing().consumes("fit", ["sample_weight"])
    assert not [module for module in modules if module.startswith("sklearn") and "._" in module]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_class_without_weight_gets_no_probability(n_classes, lazy):
    classes = np.where(np.arange(120) < 5, 0, 1 + labels * (n_classes - 2))
    rows = pytest.importorskip("dask.array").from_array(X, (40, 3)) if lazy else X
    shares = MAPLogisticRegression().fit(rows, classes, classes > 0).predict_proba(X)
    assert shares[:, 0].max() < 1e-9
    if n_classes == 3:  # two scores, each under the prior, are one under twice its variance
        expected = reference_logistic(C=2).fit(X[5:], classes[5:]).predict_proba(X)
        assert_allclose(shares[:, 1:], expected, atol=1e-6)


def test_the_drop_in_takes_alpha_for_one_over_c():
    found = linear_model.LogisticRegression(alpha=4, solver="auto").fit(X, labels)
    assert_allclose(found.coef_, reference_logistic(C=0.25).fit(X, labels).coef_, rtol=1e-6)
    with pytest.raises(ValueError, match="only one"):
        found.set_params(C=2).fit(X, labels)
