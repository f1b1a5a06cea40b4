"""Grades from biased, unequally reliable graders. It shares no numerics with the regressions."""
