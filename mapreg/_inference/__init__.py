"""The mode at given scales, and what follows from it: the posterior, intervals and streams."""
