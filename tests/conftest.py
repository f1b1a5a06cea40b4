"""Settings for the whole suite: repeatable examples, and one thread for each worker."""

import os

from hypothesis import HealthCheck, settings

# On small problems, BLAS threads only fight the other workers. numpy reads these on import.
for variable in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
    os.environ.setdefault(variable, "1")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
