"""The exact maximum of a subproblem with L1 terms or bounds, whose Hessian is a matrix.

Once it is known which coefficients are inactive and on which side the rest lie (a face), the
subproblem is a plain quadratic. Each round activates some, solves, and drops those that cross over
(Lawson and Hanson 1974; Osborne, Presnell and Turlach 2000).
"""

from itertools import islice

import numpy as np
from scipy.linalg import blas, lapack, qr_delete

from mapreg._linalg.conjugate_gradients import ROUNDING
from mapreg._linalg.factors import EPS, WELL_CONDITIONED, inverse_root
from mapreg._linalg.hessian import DenseHessian
from mapreg._planner import Doubt
from mapreg._solvers.subproblem.base import EXACT, Direction, Subproblem
from mapreg._solvers.subproblem.fista import fista
from mapreg._typing import Array

# On a singular face this turns an endless ridge into a long step, which an L1 term then stops.
DAMPING = 1e-13
ROOT_DAMPING = 1e-22
GRAM_ROUNDING = 200 * EPS  # what the sums over many rows leave of a zero pivot
UNTHREADED = 64  # the side up to which scipy's LAPACK wakes no threads to compete with numpy's


def by_active_set(subproblem: Subproblem, start: Array | None) -> Direction:
    """Solve from `start`; where the face is nearly singular, again from a root if there is one."""
    penalty, hessian = subproblem.penalty, subproblem.hessian
    search = ActiveSet(subproblem)
    theta, increase, finished = search.maximum(*_first_face(subproblem, start))
    doubt = Doubt.NONE
    if finished and search.least_pivot < 100 * WELL_CONDITIONED:
        move = theta - subproblem.centre
        withheld = search.damping * float(hessian.diagonal @ move**2)
        # A slope that is nothing beside the L1 weights can only be followed to the first zero.
        futile = max(1e-17 * subproblem.magnitude(theta), 1e-10 * float(penalty.l1 @ abs(move)))
        held_back = 100 * withheld > increase > futile
        harmless = not held_back and search.only_copies(np.flatnonzero(~penalty.inactive(theta)))
        if not hessian.has_root:
            doubt = Doubt.FAILED if held_back else Doubt.SLIGHT if harmless else Doubt.SERIOUS
            finished = not held_back
        else:
            doubt = Doubt.NONE if harmless else Doubt.SERIOUS
            rooted = subproblem.using(DenseHessian(root=hessian.root()), subproblem.plan)
            careful = ActiveSet(rooted, from_root=True)
            theta, increase, finished = careful.maximum(theta, rooted.gradient_at(theta), 1)
    if not finished:
        return Direction(theta, increase, np.inf, doubt)
    decrement = max(increase, 0.0)
    return Direction(theta, decrement, EXACT * decrement, doubt, 1000 * EPS / search.least_pivot)


def _first_face(subproblem: Subproblem, start: Array | None) -> tuple[Array, Array, int]:
    """Where to begin, the gradient there, and how many coefficients may enter at first."""
    theta, gradient, size = subproblem.centre, subproblem.gradient, len(subproblem.centre)
    if start is not None:
        return start, subproblem.gradient_at(start), size
    if size > 2 * UNTHREADED:
        penalty = subproblem.penalty
        if np.count_nonzero(penalty.subgradient(theta, gradient) * penalty.inactive(theta)) > 10:
            # Thirty steps of FISTA find most signs, for the price of a few factors.
            *_, (theta, gradient) = islice(fista(subproblem), 30)
            return theta, gradient, size
    return theta, gradient, size if size <= 24 else 2


class ActiveSet:
    """One search, by Cholesky factors of the faces or from the Hessian's root."""

    def __init__(self, subproblem: Subproblem, from_root: bool = False) -> None:
        self.subproblem, self.penalty, self.from_root = subproblem, subproblem.penalty, from_root
        hessian = subproblem.hessian
        diagonal = hessian.diagonal if from_root else hessian.matrix.diagonal()
        self.scale = inverse_root(diagonal + subproblem.ridge)
        self.rounding = np.sqrt(diagonal * (ROUNDING * subproblem.null_loss))
        self.rounding += 1e-13 * self.penalty.l1
        self.face, self.upper = np.empty(0, dtype=int), np.empty((0, 0))  # the last factored
        if not self.from_root:
            matrix = hessian.matrix
            self.damping = DAMPING * max(1, len(matrix) / 20)
            self.unit = matrix * self.scale * self.scale[:, None]
            self.unit.flat[:: len(matrix) + 1] = 1 + self.damping

    @property
    def least_pivot(self) -> float:
        return float(abs(self.upper.diagonal()).min(initial=1)) ** 2

    def maximum(self, theta: Array, gradient: Array, batch: int) -> tuple[Array, float, bool]:
        """Climb from `theta`, letting up to `batch` coefficients enter at first.

        Also return the increase, and whether the search came to its end.
        """
        subproblem, penalty = self.subproblem, self.penalty
        if np.count_nonzero(self.scale) < len(theta):  # the prior alone places these
            theta = np.where(
                (self.scale == 0) & (penalty.l1 > 0), penalty.clip(penalty.mean), theta
            )
        increase = 0.0 if theta is subproblem.centre else subproblem.increase(theta, gradient)
        solved = False
        for _ in range(100 + 10 * len(theta)):
            slope, inactive = penalty.subgradient(theta, gradient), penalty.inactive(theta)
            entering = (inactive & (abs(slope) > self.rounding)).nonzero()[0]
            if solved and not len(entering):
                return theta, increase, True
            if len(entering) > batch:
                violation = abs(slope[entering]) * self.scale[entering]
                entering = entering[violation.argpartition(-batch)[-batch:]]
            inactive[entering] = False
            for greedy in True, False:
                trial = self._face_maximum(theta, slope, ~inactive, greedy)
                trial_gradient = subproblem.gradient_at(trial)
                if (trial_increase := subproblem.increase(trial, trial_gradient)) > increase:
                    batch = 2 * int(np.count_nonzero(trial[entering] != theta[entering])) or 1
                    theta, gradient, increase = trial, trial_gradient, trial_increase
                    break
            else:
                if solved or not len(entering):
                    return theta, increase, True
            solved = True
        return theta, increase, False

    def only_copies(self, face: Array) -> bool:
        """Whether each small pivot of the face is an exact dependency, which needs no care."""
        unit = self.unit[np.ix_(face, face)] - self.damping * np.eye(len(face))
        upper, _, rank, _ = lapack.dpstrf(unit, tol=GRAM_ROUNDING) if len(face) else (unit, 0, 0, 0)
        return bool(upper.diagonal()[:rank].min(initial=1) ** 2 > WELL_CONDITIONED)

    def _face_maximum(self, theta: Array, slope: Array, active: Array, greedy: bool) -> Array:
        """Solve on the face, drop what leaves it, and repeat until nothing does.

        The greedy way drops all that leave at once, and may end lower than it began. The other
        stops at the first, and cannot.
        """
        penalty = self.penalty
        away = theta - penalty.mean
        side = np.where(away, away, slope) * penalty.l1
        zeros = penalty.clip(penalty.mean)
        low = np.where(side > 0, zeros, penalty.lower)
        high = np.where(side < 0, zeros, penalty.upper)
        while True:
            step = self._solve(active.nonzero()[0], slope)
            end = theta + step
            reached: Array = np.minimum(np.maximum(end, low), high)
            crossed = reached != end
            if not np.count_nonzero(crossed):
                return reached
            if greedy:
                end = np.where(crossed, reached, theta)
            else:
                room = np.where(crossed, reached - theta, 1) / np.where(crossed, step, 1)
                crossed &= ~(room > room.min())
                end = np.where(crossed, reached, np.clip(theta + room.min() * step, low, high))
            slope = slope - self.subproblem.times(end - theta)
            theta, active = end, active & ~crossed

    def _solve(self, face: Array, slope: Array) -> Array:
        """The step that removes the slope on the face, and moves nothing else."""
        step = np.zeros(len(slope))
        if not len(face):
            return step
        if self.from_root:
            return self._solve_from_root(face, slope)
        scaled = (slope * self.scale)[face]
        upper = self._factor(face)
        solution = _solve_with(upper, scaled)
        # A second solve takes the damping's bias out of every direction that has curvature.
        step[face] = solution + _solve_with(upper, self.damping * solution)
        step *= self.scale
        return step

    def _factor(self, face: Array) -> Array:
        """The upper Cholesky factor of the face; from the last one if that had one more."""
        last, self.face = self.face, face
        if len(face) > UNTHREADED and len(last) == len(face) + 1:
            place = int(np.append(last[:-1] != face, True).argmax())
            if np.array_equal(last[place + 1 :], face[place:]):
                self.upper = _without(self.upper, place)
                return self.upper
        while (upper := _cholesky(self.unit.take(face, 0).take(face, 1))) is None:
            # Rounding in the matrix outweighed the damping.
            self.unit.flat[:: len(self.unit) + 1] += 99 * self.damping
            self.damping *= 100
        self.upper = upper
        return upper

    def _solve_from_root(self, face: Array, slope: Array) -> Array:
        """The same from the root, and damped only if a slope remains along an endless ridge."""
        subproblem, step = self.subproblem, np.zeros(len(slope))
        hessian, ridge = subproblem.hessian.restricted(face), subproblem.ridge[face]
        step[face] = hessian.factor(ridge).solve(slope[face])
        if (abs(slope - subproblem.times(step)) > self.rounding)[face].any():
            damping = ROOT_DAMPING * hessian.diagonal * (self.penalty.l1[face] > 0)
            step[face] = hessian.factor(ridge + damping).solve(slope[face])
        return step


def _cholesky(matrix: Array) -> Array | None:
    if len(matrix) <= UNTHREADED:
        upper, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
        return None if failed else upper
    try:
        return np.linalg.cholesky(matrix.T).T
    except np.linalg.LinAlgError:
        return None


def _without(upper: Array, place: int) -> Array:
    """The factor less one coefficient, by rotations, in a time that is only quadratic."""
    turn = np.eye(len(upper), order="F")
    smaller = qr_delete(turn, upper, place, which="col", overwrite_qr=True, check_finite=False)[1]
    return np.asfortranarray(smaller[:-1])


def _solve_with(upper: Array, vector: Array) -> Array:
    solution: Array = blas.dtrsv(upper, blas.dtrsv(upper, vector, trans=1))
    return solution
