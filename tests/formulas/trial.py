"""A simulated trial with patients, clinics, categories and a curve."""

from functools import cache

import numpy as np
import pytest
from scipy.special import expit

pd = pytest.importorskip("pandas")


@cache
def _trial(n_patients, size):
    rng = np.random.default_rng(0)
    n = n_patients * size
    patient = rng.permutation(np.arange(n) % n_patients)
    table = pd.DataFrame({"patient": patient, "week": rng.normal(size=n)})
    for name, levels in {"arm": "AB", "dose": "HLM", "clinic": "pqrstuv"}.items():
        table[name] = rng.choice(list(levels), n)
    table["age"], table["time"] = rng.uniform(1, 4, n), rng.uniform(1, 2, n)
    level, tilt = rng.normal(size=(2, n_patients))[:, patient]
    score = 0.2 + level + (0.4 + 0.3 * level + 0.6 * tilt) * table["week"]
    score += 0.6 * np.sin(2 * table["age"]) + 0.3 * (table["arm"] == "B") * table["week"]
    score += 0.4 * rng.normal(size=7)[table["clinic"].map("pqrstuv".index)]
    classes = np.column_stack([score, 0 * score, -score]) + rng.gumbel(size=(n, 3))
    return table.assign(
        y=score + rng.normal(size=n),
        cured=1 * (rng.uniform(size=n) < expit(score)),
        visits=rng.poisson(np.exp(score / 2) * table["time"]),
        cost=rng.gamma(3, np.exp(score / 2) / 3),
        grade=np.array(list("uvw"))[classes.argmax(axis=1)],
    )


def trial(n_patients=30, size=12):
    return _trial(n_patients, size).copy()
