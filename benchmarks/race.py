"""Time mapreg, at its defaults, beside the fastest peer on each workload.

    python benchmarks/race.py                 every workload, the chart, and footprint.py's figures
    python benchmarks/race.py lasso_wide ...  only these rows

champions.json names each workload's peer, with the loosest tolerance and the better thread count
at which it comes within a millionth of the best known loss. The exit status is 1 if mapreg comes
less close, or if a speed-up is under the workload's floor.
"""

import json
import sys
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import footprint
import matplotlib.pyplot as plt
from measuring import peak_bytes, seconds_of
from peers import peers_for
from scipy.stats import gmean
from threadpoolctl import threadpool_limits
from workloads import WORKLOADS

import mapreg

HERE = Path(__file__).parent
CHAMPIONS = json.loads((HERE / "champions.json").read_text())
ACCURACY = 1e-6
ROUNDS = 5


class Row(NamedTuple):
    name: str
    peer: str
    speedup: float
    met: bool


def fit_mapreg(problem):
    prior = "laplace" if problem.model in ("lasso", "logistic_l1") else "gaussian"
    if problem.model in ("ridge", "lasso"):
        model = mapreg.MAPLinearRegression(prior, alpha=problem.strength)
    else:
        scale = problem.strength if prior == "laplace" else problem.strength**0.5
        model = mapreg.MAPLogisticRegression(prior, prior_scale=scale)
    return model.fit(problem.X, problem.y)


def race(name):
    champion = CHAMPIONS[name]
    package = champion["peer"].split("-")[0]
    if find_spec(package) is None:
        print(f"| {name} | skipped: {package} is not installed |")
        return None
    problem = WORKLOADS[name]()
    peer = peers_for(problem)[champion["peer"]]
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(seconds_of(fit_mapreg, problem, settle=True))
        with threadpool_limits(champion["threads"]), warnings.catch_warnings(action="ignore"):
            theirs.append(seconds_of(peer, problem, champion["tol"], settle=True))
    model, peak = peak_bytes(fit_mapreg, problem)
    excess = problem.loss(model.coef_, model.intercept_) / champion["best_loss"] - 1
    speedup, (rows, columns) = min(theirs) / min(ours), problem.X.shape
    print(
        f"| {name} | {rows:,} x {columns:,} | {min(ours):.3f} | {champion['peer']} "
        f"| {min(theirs):.3f} | {speedup:.1f}x | {champion['floor']}x | {max(excess, 0):.0e} "
        f"| {peak / 1e6:.0f} |",
        flush=True,
    )
    met = excess <= ACCURACY and speedup >= champion["floor"]
    return Row(name, champion["peer"], speedup, met)


def draw(rows):
    rows = sorted(rows, key=lambda row: row.speedup)
    figure, ax = plt.subplots(figsize=(7, 4.4), layout="constrained")
    bars = ax.barh([row.name for row in rows], [row.speedup for row in rows], color="#3b6ea8")
    ax.bar_label(bars, [f"{row.speedup:.1f}x  {row.peer}" for row in rows], padding=4, fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xlabel="Speed-up over the fastest other library", xlim=(0, 1.45 * rows[-1].speedup))
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "images" / "race.png", dpi=110)


if __name__ == "__main__":
    print(", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn")))
    print("| Workload | Shape | mapreg, s | Peer | Peer, s | Speed-up | Floor | Excess loss | MB |")
    print("|---|--:|--:|---|--:|--:|--:|--:|--:|")
    results = [row for name in sys.argv[1:] or WORKLOADS if (row := race(name))]
    short = [row.name for row in results if not row.met]
    mean = gmean([row.speedup for row in results])
    print(f"\nGeometric mean {mean:.2f}x; short: {', '.join(short) or 'none'}")
    if not sys.argv[1:]:
        draw(results)
        footprint.report()
    sys.exit(bool(short))
