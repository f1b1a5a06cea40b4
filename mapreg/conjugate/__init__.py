"""Priors whose posterior, and so whose MAP estimate, has a closed form.

Each distribution is immutable: ``update`` returns the posterior, and its ``mode`` is the MAP
estimate. Parameters and data broadcast, so many groups are one call.
"""

from mapreg.conjugate._counts import Beta, Dirichlet, Gamma
from mapreg.conjugate._measurements import InverseGamma, Normal

__all__ = ["Beta", "Dirichlet", "Gamma", "InverseGamma", "Normal"]

# Pickles name the public path, so they outlive a move of the private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
