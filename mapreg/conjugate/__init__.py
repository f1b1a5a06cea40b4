"""Priors whose posterior, and so whose MAP estimate, has a closed form.

Each distribution is immutable: ``update`` returns the posterior, and its ``mode`` is the MAP
estimate. Parameters and data broadcast, so many groups are one call.
"""

from mapreg._saving.saved import claim as _claim
from mapreg.conjugate._counts import Beta, Dirichlet, Gamma
from mapreg.conjugate._measurements import InverseGamma, Normal

__all__ = ["Beta", "Dirichlet", "Gamma", "InverseGamma", "Normal"]

_claim(globals())
