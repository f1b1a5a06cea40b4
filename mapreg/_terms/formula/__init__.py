"""Model formulas (Wilkinson and Rogers 1973), with lme4's random effects and mgcv's smooths.

`tokens` and `parser` read the text, `algebra` expands its operators, and `definitions` gives the
terms that result. Nothing is ever evaluated as Python.
"""
