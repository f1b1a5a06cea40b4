"""The Hessian of rows in memory, and the ways to invert it."""
