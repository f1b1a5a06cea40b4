"""A Metropolis sampler over many chains at once, which shares no code with mapreg."""

import numpy as np


def metropolis(log_density, start, steps=1200, chains=250, seed=0):
    """Draws from a density that maps rows of parameters to their logs.

    Each half of the chains takes its steps from differences within the other half, so the
    proposals adapt to any scale and correlation while the target stays exact.
    """
    rng, size = np.random.default_rng(seed), len(start)
    # The chains amplify any change of their start, so a fit's rounding must not reach it.
    halves = np.round(start, 4) + 1e-3 * rng.random((2, chains, size))
    heights, draws = np.array([log_density(half) for half in halves]), []
    for step in range(steps):
        for own in 0, 1:
            first, second = halves[1 - own][rng.integers(chains, size=(2, chains))]
            length = rng.choice([0.3, 1.0, 2.0], (chains, 1)) / size**0.5
            trial = halves[own] + length * (first - second)
            height = log_density(trial)
            moved = np.log(rng.random(chains)) < height - heights[own]
            halves[own, moved], heights[own, moved] = trial[moved], height[moved]
        if step >= steps // 3 and step % 10 == 0:
            draws.append(halves.reshape(-1, size).copy())
    return np.concatenate(draws)
