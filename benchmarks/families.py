"""Race Poisson, gamma and Tweedie fits against the faster of glum and scikit-learn.

    python benchmarks/families.py [FIT ...]

The method is that of models.py. A single ratio is noisy, so read the mean.
"""

import sys

from models import glm, table
from scipy.stats import gmean
from tables import dense, onehot, pairs

from mapreg.likelihoods import Gamma, Poisson, Tweedie

FITS = {  # the likelihood; the recipe and the table; a prior and its scale, unless Gaussian and 1
    "contacts": (Poisson(), (dense, "Ecdat", "DoctorContacts", "mdu")),
    "visits": (Poisson(), (dense, "AER", "NMES1988", "visits")),
    "visits_pairs": (Poisson(), (pairs, "AER", "DoctorVisits", "visits")),
    "hospital_l1": (Poisson(), (onehot, "COUNT", "medpar", "los"), "laplace", 0.1),
    "trips_l1": (Poisson(), (pairs, "AER", "RecreationDemand", "trips"), "laplace", 0.02),
    "wages": (Gamma(1), (dense, "AER", "CPS1988", "wage")),
    "homes": (Gamma(1), (dense, "mosaicData", "SaratogaHouses", "price")),
    "hours": (Tweedie(1.5, 1), (dense, "AER", "Fertility2", "work")),
}

if __name__ == "__main__":
    print("| Fit | Shape | mapreg, ms | Peer, ms | Speed-up |\n|---|--:|--:|--:|--:|")
    speedups = []
    for name in sys.argv[1:] or FITS:
        likelihood, source, *prior = FITS[name]
        X, y = table(*source)
        ours, theirs = glm(likelihood, X, y, *prior)
        speedups.append(theirs / ours)
        shape = "{:,} x {:,}".format(*X.shape)
        print(f"| {name} | {shape} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {speedups[-1]:.2f}x |")
    print(f"\nGeometric mean {gmean(speedups):.2f}x; least {min(speedups):.2f}x")
