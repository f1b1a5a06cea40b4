"""Rough prices in seconds, from which every choice of method follows.

They were measured on two 3 GHz cores. Only their ratios matter, and those vary little between
machines; a wrong guess costs time, never accuracy.
"""

import numpy as np

MULTIPLY_ADD = 5e-11  # inside a matrix product, which runs at the processor's speed
DENSE_ENTRY = 4e-10  # of a matrix-vector product, which runs at the memory's
SPARSE_ENTRY = 1.3e-9  # the same, through an index and on one thread
SPARSE_PAIR = 6e-9  # two non-zeros of one row, in a sparse Gram matrix
CALL = 2e-6  # numpy's own charge for any operation

NEGLIGIBLE = 2e-4  # less than checking the input takes
CHEAP = 0.02  # what a fit will spend to be exact as a matter of course
AFFORDABLE = 0.25  # what a fit will spend to be exact when in doubt
PATIENT = 3.0  # what it will spend when, with no prior to speak of, only a factor can tell the rank
LAST_RESORT = 60.0  # what it will spend when the answer is otherwise known to be wrong

MAX_MATRIX_SIDE = 10_000  # 800 MB, and a factor needs as much again


def cholesky(side: int) -> float:
    """Price of a Cholesky factor, which runs at about half of a product's speed."""
    return side**3 / 3 * MULTIPLY_ADD + 6 * side**2 * DENSE_ENTRY + 10 * CALL


def qr(rows: int, columns: int) -> float:
    """Price of a QR factor, which runs at about a fifth of a product's speed."""
    if min(rows, columns) > MAX_MATRIX_SIDE:
        return np.inf
    return 5 * rows * columns * (min(rows, columns) * MULTIPLY_ADD + DENSE_ENTRY)
