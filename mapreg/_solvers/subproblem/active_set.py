"""The exact maximum of a model with kinks or bounds, whose curvature is a matrix.

Once it is known which coefficients are inactive and on which side the rest lie (a face), the
model is a plain quadratic. Each round frees some, solves, and pins those that cross over.
"""

import numpy as np
from scipy.linalg import blas, lapack, qr_delete

from mapreg._linalg.factors import EPS, WELL_CONDITIONED
from mapreg._linalg.hessian import DenseHessian
from mapreg._solvers.subproblem.base import Subproblem
from mapreg._typing import Array

# On a singular face this turns an endless ridge into a long step, which a kink then stops.
DAMPING = 1e-13
ROOT_DAMPING = 1e-22
UNTHREADED = 64  # the side up to which scipy's LAPACK wakes no threads to compete with numpy's


class ActiveSet:
    def __init__(self, model: Subproblem) -> None:
        self.model, self.prior = model, model.prior
        matrix = model.curvature.matrix
        self.scale = model.scale
        self.damping = DAMPING * max(1, len(matrix) / 20)
        self.unit = matrix * self.scale * self.scale[:, None]
        self.unit.flat[:: len(matrix) + 1] = 1 + self.damping
        self.rounding = np.sqrt(model.curvature.diagonal * (1e-28 * model.objective.term.null_loss))
        self.rounding += 1e-13 * self.prior.l1
        self.face, self.upper = np.empty(0, dtype=int), np.empty((0, 0))  # the last factored
        self.finished, self.precise, self.careful, self.error = False, True, False, 1.0

    def maximum(self, theta: Array, gradient: Array, batch: int) -> tuple[Array, float]:
        """Climb from `theta`, freeing up to `batch` coefficients at first; also return the gain."""
        model, prior = self.model, self.prior
        if np.count_nonzero(self.scale) < len(theta):  # the prior alone places these
            theta = np.where((self.scale == 0) & (prior.l1 > 0), prior.clip(prior.mean), theta)
        gain, solved = 0.0 if theta is model.centre else model.gain(theta, gradient), False
        for _ in range(100 + 10 * len(theta)):
            slope, inactive = prior.slope(theta, gradient), prior.inactive(theta)
            entering = (inactive & (abs(slope) > self.rounding)).nonzero()[0]
            if solved and not len(entering):
                break
            if len(entering) > batch:
                violation = abs(slope[entering]) * self.scale[entering]
                entering = entering[violation.argpartition(-batch)[-batch:]]
            inactive[entering] = False
            for greedy in True, False:
                trial = self._face_maximum(theta, slope, ~inactive, greedy)
                trial_gradient = model.gradient_at(trial)
                if (trial_gain := model.gain(trial, trial_gradient)) > gain:
                    batch = 2 * int(np.count_nonzero(trial[entering] != theta[entering])) or 1
                    theta, gradient, gain = trial, trial_gradient, trial_gain
                    break
            else:
                if solved or not len(entering):
                    break
            solved = True
        else:
            return theta, gain
        least = float(abs(self.upper.diagonal()).min(initial=1)) ** 2
        if least < 100 * WELL_CONDITIONED and not self.careful:
            curvature, move = model.curvature, theta - model.centre
            withheld = self.damping * float(curvature.diagonal @ move**2)
            # A slope that is nothing beside the kinks can only be followed as far as the first.
            futile = max(1e-17 * model.magnitude(theta), 1e-10 * float(prior.l1 @ abs(move)))
            held_back = 100 * withheld > gain > futile
            self.precise = not (held_back or curvature.refit_is_cheap)
            self.precise &= self._only_copies(np.flatnonzero(~prior.inactive(theta)))
            cheap = curvature.root_seconds <= curvature.root_budget
            if cheap or (held_back and curvature.turn_to_root()):
                self.careful, model.curvature = True, DenseHessian(root=curvature.root())
                return self.maximum(theta, model.gradient_at(theta), 1)
            if held_back:
                return theta, gain
        self.finished, self.error = True, 1000 * EPS / least
        return theta, max(gain, 0.0)

    def _only_copies(self, face: Array) -> bool:
        """Whether each small pivot of the face is an exact dependency, which needs no care."""
        unit = self.unit[np.ix_(face, face)] - self.damping * np.eye(len(face))
        upper, _, rank, _ = lapack.dpstrf(unit, tol=30 * EPS) if len(face) else (unit, 0, 0, 0)
        return bool(upper.diagonal()[:rank].min(initial=1) ** 2 > WELL_CONDITIONED)

    def _face_maximum(self, theta: Array, slope: Array, free: Array, greedy: bool) -> Array:
        """Solve on the face, pin what leaves it, and repeat until nothing does.

        The greedy way pins all that leave at once, and may end lower than it began. The other
        stops at the first, and cannot.
        """
        prior = self.prior
        away = theta - prior.mean
        side = np.where(away, away, slope) * prior.l1
        kinks = prior.clip(prior.mean)
        low, high = np.where(side > 0, kinks, prior.lower), np.where(side < 0, kinks, prior.upper)
        while True:
            step = self._solve(free.nonzero()[0], slope)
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
            theta, slope, free = end, slope - self.model.times(end - theta), free & ~crossed

    def _solve(self, face: Array, slope: Array) -> Array:
        """The step that removes the slope on the face, and moves nothing else."""
        step = np.zeros(len(slope))
        if not len(face):
            return step
        if self.careful:
            return self._solve_carefully(face, slope)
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

    def _solve_carefully(self, face: Array, slope: Array) -> Array:
        """The same from the root, and damped only if a slope remains along an endless ridge."""
        model, step = self.model, np.zeros(len(slope))
        curvature, ridge = model.curvature.restricted(face), model.ridge[face]
        step[face] = curvature.factor(ridge).solve(slope[face])
        if (abs(slope - model.times(step)) > self.rounding)[face].any():
            damping = ROOT_DAMPING * curvature.diagonal * (self.prior.l1[face] > 0)
            step[face] = curvature.factor(ridge + damping).solve(slope[face])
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
