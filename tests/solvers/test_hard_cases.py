"""At default settings, every hard input reaches its true optimum, with no warning."""

import pytest
from hard_cases import CASES, OPTIMA, drop_in_for, estimator_for, fit, relative_error
from sklearn.exceptions import ConvergenceWarning

from mapreg import linear_model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", ["natural", "gradient", "drop-in"])
@pytest.mark.parametrize("name", CASES)
def test_reaches_the_optimum_or_says_there_is_none(name, route):
    case = CASES[name]()
    drop_in = route == "drop-in"
    model = drop_in_for(case, linear_model) if drop_in else estimator_for(case, solver=route)
    if case.get("exists", True):
        assert fit(model, case).converged_
        # The drop-in classes round their coefficients to X's float32, as scikit-learn does.
        tolerance = 1e-4 if drop_in and case["X"].dtype == "float32" else 1e-6
        assert relative_error(case, model, OPTIMA[name]) < tolerance
    else:
        with pytest.warns(ConvergenceWarning, match="separated.*prior"):
            assert not fit(model, case).converged_
