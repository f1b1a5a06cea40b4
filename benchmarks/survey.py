"""Race mapreg, at its defaults, on real tables against the fastest accurate peer for each fit.

    python benchmarks/survey.py            the first set of tables
    python benchmarks/survey.py --small    the second set, of smaller tables
    python benchmarks/survey.py --fresh    the third, which was never profiled, and the chart
    python benchmarks/survey.py ames ...   only these

survey.json names each fit's champion, its loosest sufficient tolerance and the best known loss.
`--elect` finds them again. Some peers need many gigabytes. The exit status is 1 if mapreg's loss
is over a millionth above the best.
"""

import argparse
import json
import os
import sys
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
from election import elect
from measuring import best_seconds
from peers import peers_for
from race import ACCURACY, fit_mapreg
from scipy import sparse
from scipy.stats import gmean
from tables import FRESH_TABLES, SMALL_TABLES, TABLES, problems
from threadpoolctl import threadpool_limits

HERE = Path(__file__).parent
CHAMPIONS = HERE / "survey.json"


def peer_seconds(problem, champion):
    """Its better time, of those on one thread and on all."""
    peer, times = peers_for(problem)[champion["peer"]], []
    if champion["peer"] == "skglm":  # compile it off the clock
        peer(problem, 1e-2)
    for threads in {1, os.cpu_count()}:
        with threadpool_limits(threads):
            times.append(best_seconds(peer, problem, champion["tol"]))
    return min(times)


def race(name, problem, champions, elect_again):
    """Print one row. Return the speed-up, or None if no peer finishes, and the excess loss."""
    model, ours = fit_mapreg(problem), best_seconds(fit_mapreg, problem)
    loss = float(problem.loss(model.coef_, model.intercept_))
    with warnings.catch_warnings(action="ignore"):
        if elect_again:
            champions[name] = elect(problem, loss)
            CHAMPIONS.write_text(json.dumps(champions, indent=1) + "\n")
        champion = champions[name]
        theirs = champion["peer"] and peer_seconds(problem, champion)
    excess, speedup = max(loss / champion["best_loss"] - 1, 0), theirs and theirs / ours
    shape = "{:,} x {:,}".format(*problem.X.shape) + ", sparse" * sparse.issparse(problem.X)
    against = "none finishes | |"
    if theirs:
        against = f"{champion['peer']} | {1e3 * theirs:,.0f} | {speedup:.2f}x"
    print(f"| {name} | {shape} | {1e3 * ours:,.0f} | {against} | {excess:.0e} |", flush=True)
    return speedup, excess


def draw(speedups):
    names = sorted(speedups, key=speedups.get)
    values, ticks = [speedups[name] for name in names], [0.5, 1, 2, 5, 10, 20]
    figure, ax = plt.subplots(figsize=(7, 1 + 0.16 * len(names)), layout="constrained")
    colours = ["#3b6ea8" if value >= 1 else "#c8553d" for value in values]
    bars = ax.barh(names, [value - 1 for value in values], left=1, color=colours)
    ax.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3, fontsize=7)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(values[0] / 1.5, 1.5 * values[-1]), ylim=(-1, len(names)))
    ax.set_xlabel(f"Speed-up over the fastest other library (geometric mean {gmean(values):.1f}x)")
    ax.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    ax.minorticks_off()
    ax.tick_params(axis="y", labelsize=8, length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "images" / "survey.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--elect", action="store_true")
    options, champions = parser.parse_args(), json.loads(CHAMPIONS.read_text())
    print("| Fit | Shape | mapreg, ms | Peer | Peer, ms | Speed-up | Excess loss |")
    print("|---|--:|--:|---|--:|--:|--:|")
    tables = FRESH_TABLES if options.fresh else SMALL_TABLES if options.small else TABLES
    results = {
        f"{table}_{kind}": race(f"{table}_{kind}", problem, champions, options.elect)
        for table in options.names or tables
        for kind, problem in problems((TABLES | SMALL_TABLES | FRESH_TABLES)[table])
    }
    speedups = {name: speedup for name, (speedup, _) in results.items() if speedup}
    values, worst = list(speedups.values()), max(excess for _, excess in results.values())
    print(
        f"\nGeometric mean {gmean(values):.2f}x; least {min(values):.2f}x; behind on "
        f"{sum(value < 1 for value in values)} of {len(values)}; excess loss at most {worst:.0e}"
    )
    if options.fresh and not options.names:
        draw(speedups)
    sys.exit(worst > ACCURACY)
