"""From the plain state of each released format to that of the present one.

These functions know the old layouts, and nothing of the classes that now hold the state. Format 2
was never released.
"""

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from mapreg._saving.packing import unpacked

Plain: TypeAlias = dict[str, Any]

# The format that added each parameter, and the value under which a model fits as it did before.
ADDED_PARAMETERS = {
    "alpha": (3, 1.0),
    "weight_type": (3, "frequency"),
    "categorical_features": (3, "auto"),
    "handle_unknown": (4, "auto"),
    "formula": (4, None),
    "link": (4, "logit"),
}
# Up to format 3, a posterior's flaw was its message. These words tell them apart in every wording.
FLAW_WORDS = {"separated": "separated", "collapsed": "collapsed", "overflows": "overflow"}


def upgraded(state: Plain, version: int, parameters: Collection[str]) -> Plain:
    """The state of an estimator, a prior, a likelihood or a posterior with these `parameters`."""
    added = {
        name: value
        for name, (since, value) in ADDED_PARAMETERS.items()
        if since > version and name in parameters
    }
    state = added | state
    if "_records" in state:
        records = unpacked(state.pop("_records"), {})
        records = [_record_of_format_3(record) for record in records] if version < 3 else records
        state["_states"] = [_posterior_state(record) for record in records]
    if state.get("weight_type") == "precision":
        state["_weight_type_"] = "precision"
    if "_stream_" in state:
        # In format 1, a classifier did not note the shape of y.
        stream = {"y_ndim": 1} | unpacked(state["_stream_"], {})
        if precision_sums := stream.get("census"):
            n_rows, log_weights = precision_sums
            state["_weighting_"] = {"n_rows": n_rows, "total": n_rows, "log_weights": log_weights}
        diagonal: Any = state.pop("_diagonal_", None)
        state["_stream_"] = _diagonal_stream(stream, diagonal) if diagonal else _full_stream(stream)
    return state


def _record_of_format_3(record: Plain) -> Plain:
    """Format 1 had only the normal likelihood's parameter to estimate, and no levels."""
    absent = dict.fromkeys(["levels", "learned", "columns"])
    absent |= {"pearson": record["squares"], "estimate": record["variance"], "converged": True}
    return absent | {"totals": {}, "goodness": {}} | record


def _posterior_state(record: Plain) -> Plain:
    message = record["flaw"]
    flaws = [flaw for word, flaw in FLAW_WORDS.items() if word in message]
    return {
        "origin": _origin(record["origin"], record["theta"]),
        "raw": record["raw"],
        "theta": record["theta"],
        "gradient": record.get("gradient"),
        "matrix": record["matrix"],
        "root": record["root"],
        "levels": _named(record["levels"], "data", "indices", "indptr", "start", "stop"),
        "diagonal": record.get("diagonal", False),
        "priors": [_named(parts, "prior", "columns", "kept") for parts in record["priors"]],
        "column_scales": record["spread"],
        "walk_totals": list(record.get("totals", {}).items()),
        "learned": _named(record.get("learned"), "members", "relative", "information"),
        "flaw": (*flaws, "no_df")[0] if message else None,
        "converged": record.get("converged", True),
        "dispersion": record["variance"],
        "parameter": record["estimate"],
        "df": record["freedom"],
        "misfit": record["squares"],
        "pearson": record.get("pearson", np.nan),
        "n_observations": record.get("weight", np.inf),
        "column_moments": _named(record.get("columns"), "mean", "variance"),
        "goodness": list(record.get("goodness", {}).items()),
    }


def _full_stream(stream: Plain) -> Plain:
    expansion = stream.get("expansion")
    skew = stream.get("skew")
    past = {
        "moments": stream.get("moments"),
        "expansion": expansion
        and expansion | {"origin": _origin(expansion["origin"], expansion["theta"])},
        "waiting": stream.get("waiting", []),
        "spread": _named(stream.get("spread"), "weight", "mean", "variance"),
        "skew": skew and {"origin": _origin(skew[0], skew[1]), "cube": skew[1]},
        "classes": stream.get("classes"),
        "sums": _named(stream.get("sums"), "log_likelihood", "numerator", "denominator"),
    }
    rows = stream.get("first_rows")
    kept = rows and {"before": {}, "blocks": [rows], "n_rows": len(rows[1])}
    return {
        "intercept": stream["intercept"],
        "y_ndim": stream["y_ndim"],
        "past": past,
        "kept": kept,
    }


def _diagonal_stream(stream: Plain, diagonal: Plain) -> Plain:
    pasts = [
        past
        | {
            "terms": _named(past["terms"], "size", "places", "rows"),
            "priors": _named(past["priors"], "starts", "mean", "absolute", "relative"),
        }
        for past in diagonal["pasts"]
    ]
    return {
        "intercept": stream["intercept"],
        "y_ndim": stream["y_ndim"],
        "pasts": pasts,
        "estimates": [_named(pair, "parameter", "df") for pair in diagonal["estimates"]],
        "row_weight": diagonal["row_weight"],
        "coef_ndim": diagonal["coef_ndim"],
        "first_rows": _named(
            diagonal.get("first_rows"), "values", "rows", "columns", "y", "weights"
        ),
    }


def _origin(values: list[Any], theta: Any) -> Plain:
    """Theta was a rectangle, and several scores meant a softmax."""
    intercept, shift, level = values
    n_scores = len(theta) // (len(shift) + intercept)
    layout = {
        "intercept": bool(intercept),
        "n_features": len(shift),
        "n_scores": n_scores,
        "shift_invariant": n_scores > 1,
    }
    return {"layout": layout, "shift": shift, "level": level}


def _named(values: Any, *names: str) -> Plain | None:
    """What was saved as a bare list, under the names of its fields in their order then."""
    return dict(zip(names, values, strict=True)) if values else None
