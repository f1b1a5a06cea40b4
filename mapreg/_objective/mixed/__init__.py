"""The log-likelihood of a mixed model, with its random effects integrated out.

A level's effects are their prior's mean plus F v, with v standard normal. The `scales` are the
entries of the lower triangular F: for one effect, its standard deviation. So a scale of zero is an
ordinary point (Bates et al. 2015), and the sign of a column of F means nothing.
"""
