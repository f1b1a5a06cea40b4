"""The quadratic subproblem of a proximal Newton step, and the ways to solve it."""
