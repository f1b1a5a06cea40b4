"""The log-likelihood of a mixed model, with its random effects integrated out.

A level's effect is its prior's mean plus scale * v, with v standard normal. So a scale of zero is
an ordinary point (Bates et al. 2015), and a scale's sign means nothing.
"""
