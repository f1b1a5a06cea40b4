"""The numerics of the peer-grading model.

    score ~ Normal(grade of the item + bias of the grader, variance of the grader)

The density of all three together peaks where one busy grader's scores are taken for the grades and
that grader's variance is near zero. So the ascent climbs the posterior of the biases and log
variances with the grades integrated out, which is exact and cheap: given those, the items are
independent. The grades are then at their own mode. Every step is linear in the number of scores.
"""

from dataclasses import astuple, dataclass, replace

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import gammaln, softmax

from mapreg._typing import Array

DF_RANGE = (3.0, 100.0)  # from the heaviest tail with a mean variance, to nearly equal graders
EQUAL_DF = 1e9  # holds every grader at the same variance
# Graders who agree exactly, as on full marks, would pull the typical variance to zero.
LEAST_SHARE_OF_POOLED_VARIANCE = 0.05
# A ratio to the scores' scale. Beyond it a scale acts as zero or infinite, and rounding dominates.
SCALE_RANGE = (1e-4, 1e4)
LEAST_VARIANCE = SCALE_RANGE[0] ** 2


@dataclass(frozen=True)
class Hyperparameters:
    """The priors' parameters; None stands for one to learn."""

    grade_mean: float | None
    grade_scale: float | None
    bias_scale: float | None
    noise_scale: float | None
    noise_df: float | None


@dataclass(frozen=True)
class Fit:
    """The maximum, in the units of the scores."""

    grades: Array
    grade_std: Array
    biases: Array
    noise_scales: Array
    bias_mean: float
    hyperparameters: Hyperparameters
    history: Array
    converged: bool


@dataclass(frozen=True)
class _Prior:
    """Variances of the grades, the biases and a typical grader's noise, and that one's weight."""

    grade: float
    bias: float
    noise: float
    df: float


@dataclass(frozen=True)
class _Point:
    """A place on the log-posterior, with what the next step reuses."""

    height: float
    theta: Array
    variances: Array
    spread: Array  # the variance of each grade, given the biases
    squares: Array


def fit_grades(
    item: Array,
    grader: Array,
    score: Array,
    known: Array,
    given: Hyperparameters,
    *,
    max_iter: int,
    tol: float,
) -> Fit:
    """Fit scores whose items and graders are numbered from 0; `known` is a grade or NaN by item."""
    anchored = ~np.isnan(known)
    centre, unit = _location_and_unit(np.concatenate([score, known[anchored]]))
    grade_mean = np.nan if given.grade_mean is None else (given.grade_mean - centre) / unit
    model = _Model(item, grader, (score - centre) / unit, (known - centre) / unit, grade_mean)
    scales = {"grade": given.grade_scale, "bias": given.bias_scale, "noise": given.noise_scale}
    fixed = {
        name: float(np.clip(scale / unit, *SCALE_RANGE)) ** 2
        for name, scale in scales.items()
        if scale is not None
    }
    if given.noise_df is not None:
        fixed["df"] = given.noise_df

    prior, theta, variances = _learn_prior(model, fixed)
    theta, variances, history, converged = _ascend(model, prior, theta, variances, max_iter, tol)

    learned = Hyperparameters(
        grade_mean=float(centre + unit * theta[-2]),
        grade_scale=unit * float(np.sqrt(prior.grade)),
        bias_scale=unit * float(np.sqrt(prior.bias)),
        noise_scale=unit * float(np.sqrt(prior.noise)),
        noise_df=float(prior.df),
    )
    stated = {name: value for name, value in vars(given).items() if value is not None}
    n_densities = len(score) + anchored.sum() + len(variances)  # each is per unit of score
    return Fit(
        grades=np.where(anchored, known, centre + unit * theta[model.grades]),
        grade_std=unit * np.sqrt(_grade_variances(model, prior, theta, variances)),
        biases=unit * theta[model.biases],
        noise_scales=unit * np.sqrt(variances),
        bias_mean=float(unit * theta[-1]),
        hyperparameters=replace(learned, **stated),
        history=history - n_densities * np.log(unit),
        converged=converged,
    )


def _location_and_unit(values: Array) -> tuple[float, float]:
    reach = float(np.ptp(values))
    if reach == 0:
        return float(values[0]), abs(float(values[0])) or 1.0
    relative = (values - values[0]) / reach  # squaring the raw values could overflow
    return float(values[0] + reach * relative.mean()), reach * float(relative.std())


class _Model:
    """Standardised scores, merged by (item, grader) pair, and the log-posterior that they give.

    `theta` holds the grades, the biases, the mean grade and the mean bias, in that order.
    """

    def __init__(
        self, item: Array, grader: Array, score: Array, known: Array, grade_mean: float
    ) -> None:
        self.n_scores = np.bincount(grader)
        n_items = len(known)
        n_graders = len(self.n_scores)
        pairs, pair = np.unique(item.astype(np.int64) * n_graders + grader, return_inverse=True)
        self.item, self.grader = np.divmod(pairs, n_graders)
        self.count = np.bincount(pair).astype(np.float64)
        self.score = np.bincount(pair, score) / self.count
        self.scatter = np.bincount(grader, (score - self.score[pair]) ** 2)
        self.anchored = ~np.isnan(known)
        self.grades = slice(n_items)
        self.biases = slice(n_items, -2)

        # Only known grades can tell a lenient class from a strong one.
        bias_mean = np.nan if self.anchored.any() else 0.0
        held = np.concatenate([known, np.full(n_graders, np.nan), [grade_mean, bias_mean]])
        self.free = np.isnan(held)
        self.start = np.nan_to_num(held)
        # Raising every grade and lowering every bias changes no fitted score.
        self.shift = self.free * np.repeat([1.0, -1.0, 1.0, -1.0], [n_items, n_graders, 1, 1])
        index = np.int32 if len(pairs) < 2**31 else np.int64  # narrow indices multiply faster
        row_starts = np.concatenate([[0], np.cumsum(np.bincount(self.item))])
        self._pattern = self.grader.astype(index), row_starts.astype(index)

    def by_item(self, values: Array) -> Array:
        return np.bincount(self.item, values)

    def by_grader(self, values: Array) -> Array:
        return np.bincount(self.grader, values)

    def weights(self, variances: Array) -> Array:
        return np.asarray(self.count / variances[self.grader])

    def residuals(self, theta: Array) -> Array:
        return np.asarray(self.score - theta[self.item] - theta[self.biases][self.grader])

    def squares(self, theta: Array) -> Array:
        """Each grader's residual sum of squares."""
        return np.asarray(self.scatter + self.by_grader(self.count * self.residuals(theta) ** 2))

    def improve(self, prior: _Prior, theta: Array, variances: Array, rtol: float) -> Array:
        """Raise the log-posterior, a quadratic in theta, by conjugate gradients."""
        weights = self.weights(variances)
        links = sparse.csr_array((weights, *self._pattern), (len(self.anchored), len(variances)))
        on_item = self.by_item(weights)
        on_grader = self.by_grader(weights)

        def prior_pull(v: Array) -> Array:
            grades = (v[self.grades] - v[-2]) / prior.grade
            biases = (v[self.biases] - v[-1]) / prior.bias
            return np.concatenate([grades, biases, [-grades.sum(), -biases.sum()]])

        def curvature(v: Array) -> Array:
            product = prior_pull(v)
            product[self.grades] += on_item * v[self.grades] + links @ v[self.biases]
            product[self.biases] += on_grader * v[self.biases] + links.T @ v[self.grades]
            return np.asarray(self.free * product)

        force = weights * self.residuals(theta)
        gradient = np.concatenate([self.by_item(force), self.by_grader(force), [0, 0]])
        means = [len(on_item) / prior.grade, len(on_grader) / prior.bias]
        diagonal = np.concatenate([on_item + 1 / prior.grade, on_grader + 1 / prior.bias, means])
        # The shift is far flatter than any other direction, so it gets a scale of its own.
        along_shift = self.shift @ curvature(self.shift)

        def precondition(v: Array) -> Array:
            return np.asarray(v / diagonal + self.shift * (self.shift @ v / along_shift))

        shape = (len(theta), len(theta))
        step, _ = cg(
            LinearOperator(shape, curvature, dtype=np.float64),
            self.free * (gradient - prior_pull(theta)),
            M=LinearOperator(shape, precondition, dtype=np.float64),
            rtol=rtol,
            maxiter=200,  # each iterate improves, and the next round continues from the last
        )
        return np.asarray(theta + step)

    def given_biases(self, prior: _Prior, theta: Array, variances: Array) -> tuple[Array, Array]:
        """Return theta with the grades at their conditional mode, and their variances there."""
        weights = self.weights(variances)
        spread = ~self.anchored / (self.by_item(weights) + 1 / prior.grade)
        pull = (theta[self.grades] - theta[-2]) / prior.grade
        moved = theta.copy()
        moved[self.grades] += spread * (self.by_item(weights * self.residuals(theta)) - pull)
        return moved, spread

    def evaluate(self, prior: _Prior, theta: Array, variances: Array) -> _Point:
        """Find the log-density of the scores, known grades, biases and log variances together."""
        theta, spread = self.given_biases(prior, theta, variances)
        squares = self.squares(theta)
        likelihood = _log_normal(squares, self.n_scores, variances)
        grades = _log_normal((theta[self.grades] - theta[-2]) ** 2, 1, prior.grade)
        volume = np.log(2 * np.pi * spread[~self.anchored]).sum() / 2  # integrates the grades out
        biases = _log_normal((theta[self.biases] - theta[-1]) ** 2, 1, prior.bias)
        half = prior.df / 2
        excess = prior.noise / variances - 1
        # Summed apart from its constant, which would swamp it when df is large.
        noise = half * np.sum(np.log(prior.noise / variances) - excess)
        constant = len(variances) * (half * np.log(half) - half - gammaln(half))
        height = float(likelihood + grades + volume + biases + noise + constant)
        return _Point(height, theta, variances, spread, squares)


def _log_normal(squares: Array, count: Array | int, variance: Array | float) -> float:
    return float(-np.sum(squares / variance + count * np.log(2 * np.pi * variance)) / 2)


def _ascend(
    model: _Model, prior: _Prior, theta: Array, variances: Array, max_iter: int, tol: float
) -> tuple[Array, Array, Array, bool]:
    """Climb in the variances and in theta by turns, until a round gains at most `tol` a score."""
    point = model.evaluate(prior, theta, variances)
    count = prior.df + model.n_scores
    history: list[float] = []
    converged = False
    while not converged and len(history) < max_iter:
        start = point
        squares = prior.df * prior.noise + start.squares
        unsure = model.by_grader(model.count * start.spread[model.item])
        # Two steps with one fixed point: MacKay's is longer, and EM's cannot lose height.
        for trial in (squares / (count - unsure / start.variances), (squares + unsure) / count):
            moved = model.evaluate(prior, model.improve(prior, start.theta, trial, 0.1), trial)
            if moved.height >= start.height:  # if neither step gains, the cause is rounding
                point = moved
                break
        history.append(point.height)
        converged = bool(point.height - start.height <= tol * model.n_scores.sum())
    theta = model.improve(prior, point.theta, point.variances, rtol=1e-4)
    return theta, point.variances, np.array(history), converged


class _Uncertainty:
    """Posterior variances of the grades and biases, by belief propagation.

    They are exact when the graph of who scored what has no cycle, and close when its cycles are
    long; the exact ones would need a matrix inverse. `grade_without` and `bias_without` are, for
    each pair, the variances had that pair not been scored.
    """

    def __init__(self, model: _Model, prior: _Prior, variances: Array, sweeps: int = 3) -> None:
        noise = 1 / model.weights(variances)
        unknown = ~model.anchored[model.item]
        self.bias_without = 1 / (1 / prior.bias + model.n_scores / variances)[model.grader]
        for _ in range(sweeps):
            to_item = 1 / (noise + self.bias_without)
            on_item = model.by_item(to_item)
            self.grade_without = unknown / (on_item[model.item] - to_item + 1 / prior.grade)
            to_grader = 1 / (noise + self.grade_without)
            on_grader = model.by_grader(to_grader)
            self.bias_without = 1 / (on_grader[model.grader] - to_grader + 1 / prior.bias)
        self.item_information = on_item
        self.grade = ~model.anchored / (on_item + 1 / prior.grade)
        self.bias = 1 / (on_grader + 1 / prior.bias)
        unspent = noise / (noise + self.grade_without + self.bias_without)
        self.residual_df = model.by_grader(model.count - 1 + unspent)


def _grade_variances(model: _Model, prior: _Prior, theta: Array, variances: Array) -> Array:
    """Approximate each grade's posterior variance."""
    # The modal variances are too small for this: they take the fitted biases for the true ones.
    spent = _Uncertainty(model, prior, variances).residual_df
    variances = (prior.df * prior.noise + model.squares(theta)) / (prior.df + spent)
    uncertainty = _Uncertainty(model, prior, variances, sweeps=6)

    # Belief propagation misses that the grades and biases of a connected group can shift together.
    n_items = len(model.anchored)
    n_nodes = len(theta) - 2
    graph = sparse.coo_array((model.count, (model.item, n_items + model.grader)), (n_nodes,) * 2)
    _, groups = connected_components(graph, directed=False)
    group = groups[:n_items]
    by_grades = np.bincount(group) / prior.grade
    by_biases = np.bincount(groups[n_items:]) / prior.bias
    shift = (np.bincount(group, model.anchored) == 0) / (by_grades + by_biases)
    _, spread = model.given_biases(prior, theta, variances)
    result = np.maximum(uncertainty.grade, spread + (1 - spread / prior.grade) ** 2 * shift[group])

    if not model.anchored.any():
        if model.free[-2]:  # the mean grade is measured too, and the grades follow its error
            result += (by_grades * shift)[group] ** 2 / np.sum(by_grades * by_biases * shift)
        return np.asarray(result)
    # The class's leniency is measured too, and an error in it moves every grade.
    information = uncertainty.item_information
    on_leniency = information[model.anchored].sum()
    if not model.free[-2]:
        on_leniency += np.sum(~model.anchored / (prior.grade + 1 / information))
    return np.asarray(result + ~model.anchored / on_leniency)


def _learn_prior(model: _Model, fixed: dict[str, float]) -> tuple[_Prior, Array, Array]:
    """Return the prior that roughly maximises the evidence, and a start for the ascent."""
    guess = replace(_rough_prior(model), **fixed)
    theta = model.start
    variances = np.full(len(model.n_scores), guess.noise)
    if len(fixed) == 4:
        return guess, theta, variances
    prior = replace(guess, df=EQUAL_DF)
    least_grade = LEAST_VARIANCE
    # Equal graders first. That fit shows how unequal they are, and a second look sharpens it.
    for stage in range(3):
        if stage:
            prior = replace(prior, df=fixed.get("df") or _learn_df(model, prior, theta, variances))
        for _ in range(30):  # if it needs more, the evidence is too flat for them to matter
            theta = model.improve(prior, theta, variances, rtol=0.03)
            learned, squares, residual_df = _learn_scales(model, prior, theta, variances, guess)
            learned = replace(learned, grade=max(learned.grade, least_grade))
            old = prior
            prior = replace(learned, **(fixed | {"df": prior.df}))
            variances = (prior.df * prior.noise + squares) / (prior.df + residual_df)
            if np.allclose(astuple(prior), astuple(old), rtol=0.005, atol=0):
                break
        if not stage:
            # Otherwise, in a class with many full marks, noise would explain the few low grades.
            least_grade = prior.grade
    return prior, theta, variances


def _rough_prior(model: _Model) -> _Prior:
    """Guess the prior from how much the scores of one item disagree."""
    counts = model.by_item(model.count)
    means = model.by_item(model.count * model.score) / counts
    within = model.scatter.sum() + model.count @ (model.score - means[model.item]) ** 2
    # One imagined disagreement, of half the scores' variance, serves when there is no real one.
    within = (within + 0.5 * model.score.var()) / (counts.sum() - len(counts) + 1)
    half = max(within / 2, LEAST_VARIANCE)
    return _Prior(grade=max(means.var() / 2, half), bias=half, noise=half, df=EQUAL_DF)


def _learn_scales(
    model: _Model, prior: _Prior, theta: Array, variances: Array, guess: _Prior
) -> tuple[_Prior, Array, Array]:
    """Take a step of MacKay's rule: a variance is a sum of squares over its degrees of freedom.

    Also return each grader's squares and degrees of freedom.
    """

    def variance(squares: Array | float, df: Array | float, old: float, guessed: float) -> float:
        # The guess counts as one more observation, which keeps a variance from zero and settles
        # what the scores leave open. It lifts on the log scale, so a far smaller one can be found.
        imagined = guessed if old > guessed else old * (1 + np.log(guessed / old))
        return max(float((squares + imagined) / (df + 1)), LEAST_VARIANCE)

    def spread(deviations: Array, doubt: Array, old: float, guessed: float) -> float:
        df = np.sum(1 - doubt / old) * (1 - 1 / len(deviations))  # less one for the mean
        return variance(deviations @ deviations, df, old, guessed)

    unsure = _Uncertainty(model, prior, variances)
    squares = model.squares(theta)
    trust = 1 / (1 + squares / (prior.df * prior.noise))  # a wild grader says little of the rest
    typical = variance(trust @ squares, trust @ unsure.residual_df, prior.noise, guess.noise)
    pooled = squares.sum() / (unsure.residual_df.sum() + 1)
    learned = _Prior(
        grade=spread(theta[model.grades] - theta[-2], unsure.grade, prior.grade, guess.grade),
        bias=spread(theta[model.biases] - theta[-1], unsure.bias, prior.bias, guess.bias),
        noise=max(typical, LEAST_SHARE_OF_POOLED_VARIANCE * pooled),
        df=prior.df,
    )
    return learned, squares, unsure.residual_df


def _learn_df(model: _Model, prior: _Prior, theta: Array, variances: Array) -> float:
    """Measure how alike the graders' variances are, judging each grader by the others' scores."""
    doubt = _Uncertainty(model, prior, variances).grade_without
    # Each score less the grade that its item would have had without it.
    gaps = model.residuals(theta) * (1 + doubt * model.weights(variances))
    gaps += theta[model.biases][model.grader] - theta[-1]
    repeats = model.by_grader(model.count - 1)

    def log_likelihoods(variance: float) -> Array:  # of each grader, with the bias integrated out
        weights = 1 / (variance / model.count + doubt)
        precision = model.by_grader(weights) + 1 / prior.bias
        misfit = model.by_grader(weights * gaps**2 - np.log(weights)) + np.log(precision)
        misfit += model.scatter / variance + repeats * np.log(variance)
        return np.asarray((model.by_grader(weights * gaps) ** 2 / precision - misfit) / 2)

    grid = np.linspace(-4, 5, 31)  # log variances about the typical one, to integrate over
    table = softmax([log_likelihoods(prior.noise * np.exp(point)) for point in grid], axis=0)

    def loss(x: Array) -> float:
        log_df, offset = x
        mass = softmax(np.exp(log_df) / 2 * (offset - grid - np.exp(offset - grid)))
        # A small class says little, so lean towards 10 by a factor of about e**1.5 either way.
        lean = ((log_df - np.log(10)) / 1.5) ** 2 / 2
        return float((lean - np.log(mass @ table + 1e-300).sum()) / len(variances))

    found = minimize(loss, [np.log(10), 0], bounds=[np.log(DF_RANGE), (-3, 3)], jac="3-point")
    return float(np.exp(found.x[0]))
