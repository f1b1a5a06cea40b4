"""mapreg beside scikit-learn on the hard inputs, each at its default tolerances.

Prints the table of docs/accuracy.md.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import sklearn
from sklearn import linear_model

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hard_cases import CASES, OPTIMA, drop_in_for, estimator_for, fit, relative_error

WRONG = 0.01


def outcome(model, name):
    """A verdict, and the text of a cell."""
    case = CASES[name]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit(model, case)
        except ValueError:
            return "refused", "refused"
    warned = any(not issubclass(each.category, FutureWarning) for each in caught)
    if not case.get("exists", True):
        return ("right", "warns") if warned else ("silently wrong", "**no warning**")
    error = relative_error(case, model, OPTIMA[name])
    text = f"{error:.0e}" if error else "0"
    if warned:
        return "warned", f"{text}, warns"
    return ("silently wrong", f"**{text}**") if error > WRONG else ("right", text)


def main():
    ours, theirs = Counter(), Counter()
    print(f"| Input | mapreg | scikit-learn {sklearn.__version__} |\n|---|---|---|")
    for name, make in CASES.items():
        cells = [make.__doc__.rstrip(".")]
        for tally, model in (
            (ours, estimator_for(make())),
            (theirs, drop_in_for(make(), linear_model)),
        ):
            verdict, text = outcome(model, name)
            tally[verdict] += 1
            cells.append(text)
        print(f"| {cells[0]} (`{name}`) | {cells[1]} | {cells[2]} |")
    print(f"\nOf {len(CASES)} inputs:\nmapreg {dict(ours)}\nscikit-learn {dict(theirs)}")


if __name__ == "__main__":
    main()
