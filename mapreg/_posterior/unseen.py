"""What the prior says of a level that training did not see."""

import numpy as np

from mapreg._posterior.tilted import Factors, Tilted
from mapreg._priors.beliefs import Beliefs
from mapreg._priors.families import Gaussian
from mapreg._priors.joint import GroupLaplace, JointGaussian


def new_level(beliefs: Beliefs, column: int) -> tuple[float, float] | None:
    """The mean and the variance of its coefficient; None where the prior gives it none."""
    if column not in beliefs.whole_columns:
        return None
    belief = beliefs.items[beliefs.whole_columns[column]]
    prior, ends = belief.prior, (("lower", -np.inf), ("upper", np.inf))
    arrays = any(np.ndim(getattr(prior, name)) for name in ("mean", "scale", "lower", "upper"))
    if arrays or isinstance(prior, JointGaussian):
        return None
    mean, scale, (lower, upper) = (
        belief.values("mean"),
        belief.values("scale"),
        (belief.values(*end) for end in ends),
    )
    if lower == upper:
        return float(lower), 0.0
    if scale == np.inf:
        return None
    if isinstance(prior, GroupLaplace):
        size = np.bincount(np.asarray(prior.groups)).max()
        return 0.0, float(scale**2 * (size + 1) / size)
    if type(prior) is Gaussian and upper - lower == np.inf and lower == -upper:
        return float(mean), float(scale**2)
    own, zero = np.array([[mean], [scale], [lower], [upper]]), np.zeros(1)
    alone = Tilted(Factors(prior, zero, *own), own[0].clip(lower, upper), zero, zero, own[1])
    centre = mean if lower == -upper == -np.inf else alone.centre[0] + alone.offset[0]
    return float(centre), float(alone.width[0] ** 2)
