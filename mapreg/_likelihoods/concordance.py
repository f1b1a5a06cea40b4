"""How well risks put censored times in order."""

import numpy as np

from mapreg._typing import Array


def concordance(y: Array, risks: Array, weights: Array) -> float:
    """Harrell's (1982): of the pairs whose order is known, the share that the risks have right.

    A row that is censored at an event's time outlives it, and equal risks count half. The pairs
    are counted one bit of the risks' ranks at a time, in n log n.
    """
    keys = 2 * np.unique(-y["time"], return_inverse=True)[1] + y["event"]
    order = np.argsort(keys)  # the latest first
    ranks, weights = np.unique(risks, return_inverse=True)[1][order], weights[order]
    events = np.flatnonzero(y["event"][order])
    own_ranks, own_weights = ranks[events], weights[events]
    # For each event, the span of the later rows whose ranks so far agree with its own.
    spans = np.array([0 * events, keys[order].searchsorted(keys[order[events]])])

    def within(values: Array) -> Array:
        return np.asarray(np.diff(np.append(0, values.cumsum())[spans], axis=0)[0])

    if not (pairs := own_weights @ within(weights)):
        raise ValueError("The concordance needs a row that outlives another's event; y has none.")
    lower = np.zeros(len(events))
    for bit in reversed(range(int(ranks.max()).bit_length())):
        is_low, is_high = (ranks >> bit & 1) == 0, (own_ranks >> bit & 1) == 1
        lower += is_high * within(weights * is_low)
        lows = np.append(0, is_low.cumsum())
        spans = np.where(is_high, lows[-1] + spans - lows[spans], lows[spans])
        ranks, weights = (np.append(each[is_low], each[~is_low]) for each in (ranks, weights))
    return float(own_weights @ (lower + within(weights) / 2) / pairs)
