"""A model's columns are made of terms."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from mapreg._inputs.design import encoded
from mapreg._inputs.encoding import Coding, first_features
from mapreg._terms.columns import Columns
from mapreg._terms.terms import Category, Numbers


def test_a_run_of_numeric_columns_is_one_term():
    columns = Columns(10**6, levels={0: ["a", "b"], 7: [1, 2, None]})
    assert columns.terms == [
        Category(0, ["a", "b"], ("x0", "")),
        Numbers(range(1, 7)),
        Category(7, [1, 2, None], ("x7", "")),
        Numbers(range(8, 10**6)),
    ]
    assert columns.width == 10**6 + 3
    assert_array_equal(columns.inputs[7:12], [6, 7, 7, 7, 8])


def test_numbers_alone_are_not_copied():
    X = sparse.csr_array(([1.0], ([0], [5])), shape=(3, 10**6))
    found = first_features(X, "Model", Coding("auto", "gaussian", {}, {}, None), None)
    assert found.X is X
    assert found.columns.terms == [Numbers(range(10**6))]


@pytest.mark.parametrize("layout", [np.asarray, sparse.csc_array])
def test_terms_stand_side_by_side_and_a_new_level_has_no_entry(layout):
    X = layout(np.array([[0.5, 1, 2, 3], [0, 2, 4, 0], [1.5, 9, 0, 5]]))
    columns = Columns(4, levels={1: [1, 2]})
    design, (unseen,) = encoded(X, columns)
    assert columns.coef_names.tolist() == ["x0", "x1[1]", "x1[2]", "x2", "x3"]
    assert_array_equal(design.toarray(), [[0.5, 1, 0, 2, 3], [0, 0, 1, 4, 0], [1.5, 0, 0, 0, 5]])
    assert (unseen.column, unseen.levels, unseen.rows.tolist()) == (1, [9], [False, False, True])
