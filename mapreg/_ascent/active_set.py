"""The exact maximum of a model with kinks or bounds, whose curvature is a matrix.

Once it is known which coefficients are pinned and on which side the rest lie (a face), the
model is a plain quadratic. Each round frees some, solves, and pins those that cross over.
"""

import numpy as np
from scipy.linalg import lapack

from mapreg._ascent.model import Model
from mapreg._linalg import cost
from mapreg._linalg.factors import EPS, WELL_CONDITIONED, Cholesky
from mapreg._typing import Array

# On a singular face this turns an endless ridge into a long step, which a kink then stops.
DAMPING = 1e-12


class ActiveSet:
    def __init__(self, model: Model) -> None:
        self.model, self.prior, self.matrix = model, model.prior, model.curvature.matrix
        diagonal = self.matrix.diagonal()
        self.rounding = 1e-14 * np.sqrt(diagonal * model.objective.term.null_loss)
        self.rounding += 1e-13 * self.prior.kink
        self.finished, self.precise, self.careful = False, True, False

    def maximum(self, theta: Array, gradient: Array, batch: int) -> tuple[Array, float]:
        """Climb from `theta`, freeing up to `batch` coefficients at first; also return the gain."""
        model, prior = self.model, self.prior
        # The data says nothing of a column without curvature, so the prior alone places it.
        unseen = (model.scale == 0) & (prior.kink > 0)
        theta = np.where(unseen, prior.clip(prior.mean), theta)
        gain, solved = model.gain(theta, gradient), False
        for _ in range(100 + 10 * len(theta)):
            slope, pinned = prior.slope(theta, gradient), prior.pinned(theta)
            steepness = abs(slope)
            entering = np.flatnonzero(pinned & (steepness > self.rounding))
            if solved and not len(entering):
                break
            if len(entering) > batch:
                urge = steepness[entering] * model.scale[entering]
                entering = entering[np.argpartition(urge, -batch)[-batch:]]
            pinned[entering] = False
            face = np.flatnonzero(~pinned)
            for greedy in True, False:
                trial = self._face_maximum(theta, slope, face, greedy)
                trial_gradient = model.gradient_at(trial)
                if (trial_gain := model.gain(trial, trial_gradient)) > gain:
                    batch = max(2 * np.count_nonzero(trial[entering] != theta[entering]), 1)
                    theta, gradient, gain = trial, trial_gradient, trial_gain
                    break
            else:
                if solved or not len(entering):
                    break
            solved = True
        else:
            return theta, gain
        if not (self.precise or self.careful or prior.pinned(theta).all()):
            self.precise = self._only_copies(np.flatnonzero(~prior.pinned(theta)))
        if not (self.precise or self.careful) and model.curvature.root_seconds <= cost.AFFORDABLE:
            self.careful = True
            return self.maximum(theta, gradient, 1)
        self.finished = True
        return theta, max(gain, 0.0)

    def _only_copies(self, face: Array) -> bool:
        """Whether each small pivot of the face is an exact dependency, which needs no care."""
        scale = self.model.scale[face]
        scaled = (self.matrix[np.ix_(face, face)] + np.diag(self.model.ridge[face])) * scale
        upper, _, rank, _ = lapack.dpstrf(scaled * scale[:, None], tol=30 * EPS)
        return bool(upper.diagonal()[:rank].min(initial=1) ** 2 > WELL_CONDITIONED)

    def _face_maximum(self, theta: Array, slope: Array, face: Array, greedy: bool) -> Array:
        """Solve on the face, pin what leaves it, and repeat until nothing does.

        The greedy way pins all that leave at once, and may end lower than it began. The other
        stops at the first, and cannot.
        """
        prior, start, slope = self.prior, theta[face], slope[face]
        mean, low, high = prior.mean[face], prior.lower[face], prior.upper[face]
        side = np.where(start == mean, slope, start - mean) * prior.kink[face]
        low = np.where(side > 0, np.maximum(low, mean), low)
        high = np.where(side < 0, np.minimum(high, mean), high)
        matrix, theta = self.matrix.take(face, 0).take(face, 1), theta.copy()
        while len(face):
            step = self._solve(matrix, face, slope)
            end = start + step
            reached = np.minimum(np.maximum(end, low), high)
            crossed = reached != end
            if not crossed.any():
                theta[face] = end
                break
            if greedy:
                end = np.where(crossed, reached, start)
            else:
                room = np.where(crossed, reached - start, 1) / np.where(crossed, step, 1)
                crossed &= room <= room.min()
                end = np.where(crossed, reached, np.clip(start + room.min() * step, low, high))
            theta[face], move = end, end - start
            slope = slope - matrix @ move - self.model.ridge[face] * move
            kept = np.flatnonzero(~crossed)
            face, start, slope, low, high = (
                face[kept],
                end[kept],
                slope[kept],
                low[kept],
                high[kept],
            )
            matrix = matrix.take(kept, 0).take(kept, 1)
        return theta

    def _solve(self, matrix: Array, face: Array, slope: Array) -> Array:
        ridge = self.model.ridge[face]
        if self.careful:
            return self.model.curvature.restricted(face).factor(ridge).solve(slope)
        try:
            factor = Cholesky(matrix, ridge, DAMPING)
        except np.linalg.LinAlgError:
            factor = Cholesky(matrix, ridge, DAMPING * 100 * len(face))
        self.precise = bool(factor.upper.diagonal().min() ** 2 > 100 * WELL_CONDITIONED)
        return factor.solve(slope)
