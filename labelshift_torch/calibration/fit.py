"""Fit a calibration to labelled rows, by Newton's method."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core import squares
from ..core.inputs import check_choice
from ..core.numerics import many_small_steps
from ..core.randomness import drawn
from ..core.rows import Rows
from ..solvers.likelihood import Likelihood
from .derivatives import Derivatives, derivatives, log_marginal, observed
from .family import SAMPLE_ROWS, STANDARD_MARGIN, Chunk, Family
from .map import Calibration
from .prior import Prior

KINDS = ("none", "temperature", "bcts", "vector", "shrunk")
MOST_STEPS = 60
# Nats that a last step may gain: a class before the prior learns, and a parameter after. The step
# is still taken, so what is left is far less than the noise of half a nat a parameter.
NEAR, LEARNED = 5.0, 0.02
BLIND_ROWS = 2.0  # of label smoothing; Platt's rule gives about as many to two classes
MARGIN = 1.0  # nats that a richer map must gain beyond its parameters; see benchmark_few_rows.py
FEW_ROWS = 50  # a class; with more, class parameters that are not needed cost nothing
CLASS_ROWS = 1000  # and more for few classes; `auto` checks the fit against all the others
ROUNDING = 2e-3  # of a float32 log-likelihood
SIZE_SLACK = 0.3  # the variance, in rows², that a class's predicted size is always allowed


@dataclass(frozen=True)
class FittedCalibration:
    family: Family
    parameters: Tensor
    prior: Prior
    hessian: Tensor  # the data's, for the last block of parameters
    converged: bool

    @property
    def map(self) -> Calibration:
        return self.family.calibration(self.parameters)

    def likelihood(self, rows: Rows) -> Likelihood:
        return self.family.likelihood(rows, self.parameters)

    def count_covariance(self, rows: Rows, mix: Tensor) -> Tensor:
        """What the parameters' uncertainty adds to the sum of the posteriors of `rows` at `mix`."""
        found = derivatives(self.family, self.family.chunks(rows), self.parameters, mix, True)
        return squares.sandwich(found.hessian[-1], self.prior.covariance(self.hessian))


def fit_rows(
    rows: Rows,
    kind: str,
    train_prior: Tensor | None,
    applied_weights: Tensor | None = None,
    design_effect: float = 1.0,
) -> Calibration:
    """A map to predict with, which on few rows must not do worse than the scores as they are.

    Labels are smoothed as by Platt (1999), so that a few separable rows do not make it
    overconfident. The fit is then averaged, by Akaike's weights, with the scores as they are and
    with a fit of their scale alone.
    """
    plain, prior = _problem(rows, kind, train_prior, applied_weights, design_effect)
    family, shared = plain.family, plain.family.num_shared
    if kind == "none":
        return family.calibration(prior.as_given[0])
    blind = plain.gradient(torch.zeros_like(prior.origin))  # toward labels drawn blindly
    smoothing = BLIND_ROWS / (BLIND_ROWS + len(rows) / design_effect)
    smoothed = replace(plain, totals=plain.totals + smoothing * blind)
    fitted = _fitted(smoothed, prior)
    freedom = fitted.prior.degrees_of_freedom(fitted.hessian)
    candidates = [(fitted.parameters, float(freedom) + 2 * MARGIN)]
    for as_given in prior.as_given:
        candidates.append((as_given, 0))
        if len(rows) / design_effect < FEW_ROWS * family.num_classes:
            candidates.append(
                (_fitted(smoothed, prior.pinned(as_given, shared)).parameters, shared + MARGIN)
            )
    losses = torch.stack([plain.value(parameters) + cost for parameters, cost in candidates])
    return family.calibration(losses.neg().softmax(0) @ torch.stack([c[0] for c in candidates]))


def fit_parameters(
    rows: Rows,
    kind: str,
    train_prior: Tensor | None,
    applied_weights: Tensor | None = None,
    design_effect: float = 1.0,
) -> FittedCalibration:
    """max Σ_i log p(label_i | row i) + log prior, with p(k | row) ∝ (rows of class k) L[row, k]."""
    objective, prior = _problem(rows, kind, train_prior, applied_weights, design_effect)
    if kind == "none":
        return FittedCalibration(
            objective.family, prior.as_given[0], prior, 0 * objective.mix, True
        )
    return _fitted(objective, prior)


def _problem(
    rows: Rows,
    kind: str,
    train_prior: Tensor | None,
    applied_weights: Tensor | None,
    design_effect: float,
) -> tuple["_Objective", Prior]:
    check_choice(kind, "calibration", KINDS)
    if train_prior is None:
        train_prior = rows.label_counts() / len(rows)
    if kind == "shrunk":
        rows = enough_of_each_class(rows, design_effect)
    family, counts = Family.of(rows, kind), rows.label_counts()
    mix, prior = counts / len(rows), Prior.of(family, train_prior, applied_weights)
    chunks = family.chunks(rows)
    totals = torch.stack([observed(family, chunk) for chunk in chunks]).sum(0)
    return _Objective(family, chunks, mix, totals / design_effect, design_effect), prior


def enough_of_each_class(rows: Rows, design_effect: float) -> Rows:
    """With the large classes thinned at random. Likelihoods do not depend on the class sizes."""
    counts = rows.label_counts()
    most = max(CLASS_ROWS, SAMPLE_ROWS // rows.num_classes) * design_effect
    if counts.max() <= 2 * most:
        return rows
    chance = drawn(torch.rand, len(rows), seed=0, device=counts.device)
    return rows[(chance < (most / counts)[rows.labels]).nonzero()[:, 0]]


@dataclass(frozen=True)
class _Objective:
    """Minus the log-likelihood of the labels, with its derivatives at one point."""

    family: Family
    chunks: list[Chunk]
    mix: Tensor
    totals: Tensor
    design_effect: float

    def value(self, parameters: Tensor) -> Tensor:
        value = log_marginal(self.family, self.chunks, parameters, self.mix)
        return value / self.design_effect - self.totals @ parameters

    def gradient(self, parameters: Tensor) -> Tensor:
        found = derivatives(self.family, self.chunks, parameters, self.mix, only_biases=True)
        return found.gradient / self.design_effect - self.totals

    def at(self, parameters: Tensor) -> Derivatives:
        value, gradient, hessian = derivatives(self.family, self.chunks, parameters, self.mix)
        return Derivatives(
            value / self.design_effect - self.totals @ parameters,
            gradient / self.design_effect - self.totals,
            [block.div_(self.design_effect) for block in hessian],
        )

    def without_mixing(self) -> "_Objective":
        family = replace(self.family, whitening=None)
        chunks = [replace(chunk, features=None) for chunk in self.chunks]
        return replace(self, family=family, chunks=chunks, totals=self.totals[: family.size])

    def tolerance(self, here: Derivatives) -> float:
        """The weaker the classifier, the more it magnifies what is left of the biases' error."""
        block, sizes = squares.diagonal(here.hessian[-1]), self.totals[self.family.biases]
        variance = block if self.family.top_k else block[self.family.biases]
        strength = 1 - float(variance.sum() / (sizes @ (1 - self.mix)).clamp(min=1))
        return 0.02 * strength**2 + 1e-12

    def size_precision(self, here: Derivatives) -> Tensor:
        """How sharply the predicted class sizes must match the real ones, beyond the likelihood.

        The likelihood counts the sizes as noise, but they are known (Prentice and Pyke 1979). That
        pins the biases down, most of all for a weak classifier.
        """
        biases, block = self.family.biases, here.hessian[-1]
        own = block if self.family.top_k else block[biases, biases]
        predicted = (here.gradient + self.totals)[biases]
        return squares.inverse(squares.plus_diagonal(-own, predicted + SIZE_SLACK))

    def with_sizes(self, here: Derivatives, precision: Tensor | None) -> Derivatives:
        """Adds ½ gᵀ precision g for the gap g between the sizes, in Gauss and Newton's way."""
        if precision is None:
            return here
        gap, (*others, block) = here.gradient[self.family.biases], here.hessian
        response = block if self.family.top_k else block[:, self.family.biases]
        pull, gradient = squares.times(precision, gap), here.gradient.clone()
        gradient[-len(block) :] += squares.times(response, pull)
        block = block + squares.sandwich(response, precision)
        return Derivatives(here.value + gap @ pull / 2, gradient, [*others, block])


@many_small_steps
def _fitted(objective: _Objective, prior: Prior) -> FittedCalibration:
    """A prior that learns starts to do so near the optimum, which a map without mixing finds."""
    parameters = prior.origin.clone()
    parameters[0] = _first_scale(objective.chunks[0])
    given = prior.as_given[0, 0]  # most models are nearly calibrated, which saves a step
    if not prior.groups and 0.5 < given / parameters[0] < 2:
        parameters[0] = given
    if prior.groups:
        simple, size = objective.without_mixing(), objective.family.biases.stop
        near = _newton(simple, prior.fixed(size), parameters[:size], NEAR * len(simple.mix))
        parameters[:size] = near.parameters
    return _newton(
        objective, prior, parameters, LEARNED * len(parameters) if prior.groups else None
    )


def _newton(
    objective: _Objective, prior: Prior, parameters: Tensor, tolerance: float | None
) -> FittedCalibration:
    """Until a step promises to gain less than `tolerance`, by default the objective's own."""
    family, chunks = objective.family, objective.chunks
    damping = 1 + 30 * torch.finfo(chunks[0].shared[0].dtype).eps
    plain, sizes = objective.at(parameters), None
    for _ in range(MOST_STEPS):
        if prior.groups:
            sizes = objective.size_precision(plain)
        here = objective.with_sizes(plain, sizes)
        for block in here.hessian:
            squares.diagonal(block).mul_(damping)
        if sizes is not None:
            prior = prior.learned(parameters, -here.gradient, here.hessian[-1])
        downhill = prior.precision * (prior.mean - parameters) - here.gradient
        step = _solve_blocks(here.hessian, prior.precision, downhill)
        gain = float(step @ downhill)
        if gain < (tolerance or objective.tolerance(plain)):
            return FittedCalibration(family, parameters + step, prior, here.hessian[-1], True)
        loss = float(here.value + prior.penalty(parameters)) + ROUNDING
        for length in (0.5**power for power in range(20)):
            trial = parameters + length * step
            plain = objective.at(trial)
            if (
                objective.with_sizes(plain, sizes).value + prior.penalty(trial)
                <= loss - length * gain / 10
            ):
                break
        else:
            break
        parameters = trial
    # If only rounding hides the last of the gain, the fit is as good as the data can tell.
    return FittedCalibration(family, parameters, prior, here.hessian[-1], gain < 1)


def _first_scale(chunk: Chunk) -> Tensor:
    """Calibrated CIFAR and IMDB models have a mean margin near 1.8 times −log of their error."""
    rows, scores = chunk.rows, chunk.shared[0]
    errors = (rows.at_labels(scores) < scores.amax(1)).sum()
    return ((errors + 1) / (len(rows) + 2)).log().clamp(min=-3) * (-1.8 / STANDARD_MARGIN)


def _solve_blocks(blocks: list[Tensor], precision: Tensor, vector: Tensor) -> Tensor:
    sizes = [len(block) for block in blocks]
    parts = zip(blocks, precision.split(sizes), vector.split(sizes), strict=True)
    return torch.cat([squares.solve(squares.plus_diagonal(b, p), v) for b, p, v in parts])
