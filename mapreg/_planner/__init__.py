"""The planner: from the size of a problem to the way in which it is computed.

Costs are read here and nowhere else. A plan may change the time of a fit, never its statistics.
"""
