"""The exact maximum of a subproblem with L1 terms or bounds, whose Hessian is a matrix.

Once it is known which coefficients are inactive and on which side the rest lie (a face), the
subproblem is a plain quadratic. Each round activates some, solves, and drops those that cross over
(Lawson and Hanson 1974; Osborne, Presnell and Turlach 2000). A column that depends on the active
ones enters only alone, in exchange for one of them, so copies cost nothing.
"""

from itertools import islice

import numpy as np
from scipy.linalg import lapack

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.factors import EPS, WELL_CONDITIONED, inverse_root
from mapreg._linalg.hessian import DenseHessian, Hessian
from mapreg._linalg.updated_cholesky import UpdatedCholesky
from mapreg._planner.plan import Inexactness
from mapreg._priors.penalty import Penalty
from mapreg._solvers.subproblem.base import EXACT, Direction, Subproblem
from mapreg._solvers.subproblem.quasi_newton import quasi_newton
from mapreg._typing import Array

ROOT_DAMPING = 1e-22
GRAM_ROUNDING = 200 * EPS  # what the sums over many rows leave of a zero pivot
SMALL_PIVOT = 100 * WELL_CONDITIONED
FUTILE = 1e-10  # a slope, over its L1 weight, that could only be followed to the first zero


def by_active_set(subproblem: Subproblem, start: Array | None) -> Direction:
    """Solve from `start`; where the face is nearly singular, again from a root if there is one."""
    penalty = subproblem.penalty
    hessian = subproblem.hessian
    ridge = subproblem.ridge
    search = ActiveSet(hessian, ridge, subproblem.null_loss)
    theta, gradient, batch = _first_face(subproblem, start)
    if (thinned := search.independent(penalty, theta)) is not theta:
        theta = thinned
        gradient = subproblem.gradient_at(thinned)
    before = subproblem.increase(theta, gradient)
    theta, increase, finished = search.maximum(penalty, theta, gradient, batch)
    increase = before + increase
    inexactness = Inexactness.NONE
    pivot = search.factor.least_pivot
    if finished and pivot < SMALL_PIVOT:
        move = theta - subproblem.centre
        withheld = search.factor.damping * float(hessian.diagonal @ move**2)
        futile = max(1e-17 * subproblem.magnitude(theta), FUTILE * float(penalty.l1 @ abs(move)))
        held_back = 100 * withheld > increase > futile
        harmless = not held_back and search.only_copies(np.flatnonzero(~penalty.inactive(theta)))
        if not hessian.has_root:
            inexactness = (
                Inexactness.FAILED
                if held_back
                else Inexactness.SLIGHT
                if harmless
                else Inexactness.SERIOUS
            )
            finished = not held_back
        else:
            inexactness = Inexactness.NONE if harmless else Inexactness.SERIOUS
            rooted = subproblem.using(DenseHessian(root=hessian.root()), subproblem.plan)
            careful = RootActiveSet(rooted.hessian, ridge, subproblem.null_loss)
            gradient = rooted.gradient_at(theta)
            before = rooted.increase(theta, gradient)
            theta, increase, finished = careful.maximum(penalty, theta, gradient, 1)
            increase += before
    if not finished:
        return Direction(theta, increase, np.inf, inexactness)
    decrement = max(increase, 0.0)
    return Direction(theta, decrement, EXACT * decrement, inexactness, 1000 * EPS / pivot)


def _first_face(subproblem: Subproblem, start: Array | None) -> tuple[Array, Array, int]:
    """Where to begin, the gradient there, and how many coefficients may enter at first."""
    theta = subproblem.centre
    gradient = subproblem.gradient
    size = len(subproblem.centre)
    if start is not None:
        return start, subproblem.gradient_at(start), size
    penalty = subproblem.penalty
    inactive = penalty.inactive(theta)
    if size > 128 and np.count_nonzero(penalty.subgradient(theta, gradient) * inactive) > 30:
        # A few quasi-Newton steps find most signs, for the price of a few factors.
        *_, (theta, gradient, _) = islice(quasi_newton(subproblem), 12)
        return theta, gradient, size
    return theta, gradient, max(8, (size - int(np.count_nonzero(inactive))) // 4)


class ActiveSet:
    """Searches under one Hessian. Each face's factor serves the next, and later searches."""

    def __init__(self, hessian: Hessian, ridge: Array, null_loss: float) -> None:
        self.hessian = hessian
        self.ridge = ridge
        self.factor = UpdatedCholesky(hessian.matrix, ridge)
        diagonal = hessian.matrix.diagonal()
        self.scale = inverse_root(diagonal + ridge)
        self.units = np.sqrt(abs(diagonal + ridge))
        self.rounding = np.sqrt(abs(diagonal) * (ROUNDING * null_loss))

    def times(self, vector: Array) -> Array:
        return self.hessian.times_with(self.ridge, vector)

    def independent(self, penalty: Penalty, theta: Array) -> Array:
        """`theta`, with each L1 coefficient whose column larger ones span put to zero."""
        self.factor.cover(~penalty.inactive(theta), self._priority(penalty, theta))
        spanned = self.factor.order[self.factor.pivots < 100 * self.factor.damping]
        if len(spanned):  # in huge units, the rounding of that move would outweigh the L1 weight
            rounding = EPS * self.factor.diagonal * abs(theta - penalty.zeros)
            spanned = spanned[(rounding < FUTILE * penalty.l1)[spanned]]
        if not len(spanned):
            return theta
        theta = theta.copy()
        theta[spanned] = penalty.zeros[spanned]
        return theta

    def _priority(self, penalty: Penalty, theta: Array) -> Array:
        """How far each coefficient is from leaving; those with no L1 weight come first."""
        return np.asarray(abs(penalty.away(theta)) * self.units + penalty.never_zero)

    def maximum(
        self, penalty: Penalty, theta: Array, gradient: Array, batch: int, face_first: bool = False
    ) -> tuple[Array, float, bool]:
        """Climb from `theta`, letting up to `batch` coefficients enter at first.

        Near the maximum most of a crowd would leave again, so it is quicker to solve the
        `face_first`. Also return the increase, and whether the search came to its end.
        """
        if np.count_nonzero(self.scale) < len(theta):  # the prior alone places these
            theta = np.where((self.scale == 0) & (penalty.l1 > 0), penalty.zeros, theta)
        increase = 0.0
        solved = False
        rounding = self.rounding + FUTILE * penalty.l1
        for _ in range(100 + 10 * len(theta)):
            inactive = penalty.inactive(theta)
            entering = (inactive & (penalty.excess(theta, gradient) > rounding)).nonzero()[0]
            if solved and not len(entering):
                return theta, increase, True
            if waiting := face_first and not solved and len(entering) > 3:
                entering = entering[:0]
            slope = penalty.subgradient(theta, gradient)
            active = ~inactive
            priority = self._priority(penalty, theta)
            exchange = False
            if len(entering):
                violation = abs(slope[entering]) * self.scale[entering]
                entering = entering[(-violation).argsort()[:batch]]
                priority[entering] = np.arange(-1, -1 - len(entering), -1)
                exchange = self._admit(penalty, active, entering, priority, solved)
            for greedy in (False,) if exchange else (True, False):
                trial = self._face_maximum(penalty, theta, slope, active, priority, greedy)
                move = trial - theta
                change = self.times(move)
                if (rise := float(move @ (slope - change / 2))) > EPS * increase:
                    entered = int(np.count_nonzero(move[entering]))
                    batch = 2 * entered or (1 if solved else batch)
                    theta = trial
                    gradient = gradient - change
                    increase = increase + rise
                    break
            else:
                if solved or not (len(entering) or waiting):
                    return theta, increase, True
            solved = True
        return theta, increase, False

    def on_last_face(
        self, penalty: Penalty, theta: Array, gradient: Array
    ) -> tuple[Array, float, bool] | None:
        """The maximum on the face where the last search ended; None if the face would change."""
        inactive = penalty.inactive(theta)
        if penalty.bounded or self.factor.members != (~inactive).tobytes():
            return None
        pull = np.sign(penalty.away(theta)) * penalty.l1
        slope = gradient - pull
        end = theta + (step := self.factor.solve(slope, refine=False))
        enters = penalty.excess(end, gradient - self.times(step)) > self.rounding
        if np.count_nonzero(np.where(inactive, enters, penalty.away(end) * pull < 0)):
            return None
        return end, float(slope @ step) / 2, True

    def _admit(
        self, penalty: Penalty, active: Array, entering: Array, priority: Array, solved: bool
    ) -> bool:
        """Add to `active`; return whether its one new column depends on the others.

        Until the last face is `solved`, such a column's slope may be only that of the others.
        """
        active[entering] = True
        self.factor.cover(active, priority)
        if self.factor.least_pivot >= SMALL_PIVOT:
            return False
        spanned = self.factor.order[self.factor.pivots < SMALL_PIVOT]
        spanned = spanned[(priority[spanned] < 0) & (penalty.l1[spanned] > 0)]
        exchange = solved and entering[0] in spanned
        active[entering[1:] if exchange else spanned] = False
        return exchange

    def only_copies(self, face: Array) -> bool:
        """Whether each small pivot of the face is an exact dependency, which needs no care."""
        unit = self.hessian.matrix[np.ix_(face, face)] * self.scale[face] * self.scale[face, None]
        np.fill_diagonal(unit, 1)
        upper, _, rank, _ = lapack.dpstrf(unit, tol=GRAM_ROUNDING) if len(face) else (unit, 0, 0, 0)
        return bool(upper.diagonal()[:rank].min(initial=1) ** 2 > WELL_CONDITIONED)

    def _face_maximum(
        self,
        penalty: Penalty,
        theta: Array,
        slope: Array,
        active: Array,
        priority: Array,
        greedy: bool,
    ) -> Array:
        """Solve on the face, drop what leaves it, and repeat until nothing does.

        The greedy way drops all that leave at once, and may end lower than it began. The other
        stops at the first, and cannot.
        """
        low, high = penalty.face(theta, slope)
        while True:
            step = self._solve(penalty, active, priority, slope)
            end = theta + step
            reached: Array = np.minimum(np.maximum(end, low), high)
            crossed = reached != end
            if not np.count_nonzero(crossed):
                return reached
            if greedy:
                end = np.where(crossed, reached, theta)
            else:
                room = np.where(crossed, reached - theta, 1) / np.where(crossed, step, 1)
                crossed &= room <= (least := room.min())
                end = np.minimum(np.maximum(theta + least * step, low), high)
                end = np.where(crossed, reached, end)
            if np.count_nonzero(move := end - theta):
                slope = slope - self.times(move)
            theta = end
            active = active & ~crossed

    def _solve(self, penalty: Penalty, active: Array, priority: Array, slope: Array) -> Array:
        """The step that removes the slope on the face, and moves nothing else."""
        self.factor.cover(active, priority)
        return self.factor.solve(slope)


class RootActiveSet(ActiveSet):
    """An active set that solves each face from the Hessian's root.

    It damps a solve only if a slope remains along a ridge.
    """

    def _solve(self, penalty: Penalty, active: Array, priority: Array, slope: Array) -> Array:
        face = active.nonzero()[0]
        step = np.zeros(len(slope))
        if not len(face):
            return step
        hessian = self.hessian.restricted(face)
        ridge = self.ridge[face]
        step[face] = hessian.factor(ridge).solve(slope[face])
        if (abs(slope - self.times(step)) > self.rounding + 1e-13 * penalty.l1)[face].any():
            damping = ROOT_DAMPING * hessian.diagonal * (penalty.l1[face] > 0)
            step[face] = hessian.factor(ridge + damping).solve(slope[face])
        return step
