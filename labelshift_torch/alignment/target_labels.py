"""Let a few random target labels settle the mix and the correction, whatever has shifted.

The corrected model is recalibrated on the labels as far as they ask for it. Its mean over the
target, plus its mean error on the labelled rows, is then unbiased under any shift: prediction-
powered inference (Angelopoulos et al. 2023). That is averaged with the unlabelled answer, under a
heavy-tailed prior on how wrong the latter is.
"""

import math

import torch
from torch import Tensor

from ..core.rows import Rows
from ..estimators.base import Posterior
from .explanation import Explanation
from .scoring import Affine, Scorer

# How wrong the unlabelled answer may be beyond its own variance, from not at all to wholly: in a
# share, over the standard deviation of a label; and in a logit.
# These were chosen on the sites of scripts/benchmark_real_shifts.py.
SHARE_ERRORS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
LOGIT_ERRORS = (0.03, 0.15, 0.3, 0.6, 1.2, 2.5)
RIGHT_ODDS = 5.0  # as likely as all the others together
SCALE_ERROR = 0.5  # of the logits' scale, over that of a bias
REFUTED = 0.01  # the belief in the unlabelled answer below which the labels contradict it
FIT_VALUES = 2**20
MOST_STEPS = 50
STRETCH = 0.5  # of the squared gap to the labels' own answer, which the variance takes in


def explain_with_labels(
    scorer: Scorer, labelled: Rows, target: Rows | None, unlabelled: Explanation
) -> Explanation:
    """`labelled` holds rows of known classes, and `target` a sample of the rows with no label."""
    evidence, sample = scorer.evidence, scorer.sample(labelled, FIT_VALUES)
    table = unlabelled.logits(scorer.table(sample))
    factor, bias = _recalibration(table, scorer.labels(sample), evidence.design_effects[1])
    logits = Affine(factor * unlabelled.logits.scale, factor * unlabelled.logits.shift + bias)

    measured, noise = _prediction_powered(scorer, scorer.sample(labelled), target, logits)
    chance = evidence.design_effects[1] / evidence.num_target
    guess = unlabelled.estimate
    doubt = (unlabelled.posterior.variance - chance * guess * (1 - guess)).clamp(min=0)
    # With a row or two a class the stated variance dwarfs the share. Errors that large are left to
    # the heavy tail, or every class that one label names would leap.
    doubt = doubt.minimum((guess + evidence.known_prior) ** 2)
    mix, variance, right = _combined(guess, doubt, measured, noise)
    # No class is ruled out because a few labels lack it.
    population = unlabelled.posterior.population
    usable = _combined(population, doubt, measured, noise)[0]
    usable = usable.maximum(population / (1 + len(labelled) * population))
    usable = usable / usable.sum()
    return Explanation(
        mix,
        Posterior(usable, usable, variance + chance * mix * (1 - mix)),
        logits.under(usable, -1),
        "unexplained" if right < REFUTED else unlabelled.verdict,
        unlabelled.trust,
    )


def _prediction_powered(
    scorer: Scorer, labelled: Rows, target: Rows | None, logits: Affine
) -> tuple[Tensor, Tensor]:
    """An unbiased estimate of the target rows' mix, and its variance."""
    evidence, rows = scorer.evidence, len(labelled)
    assert evidence.target_counts is not None
    counts = evidence.target_counts[evidence.known]
    if not target:
        return counts / counts.sum(), torch.zeros_like(counts)
    sums = counts.new_zeros(2, len(counts))
    chunks, labels = scorer.chunks(labelled), scorer.labels(labelled)
    for table in chunks:
        own, labels = labels[: len(table), None], labels[len(table) :]
        errors = -logits(table).softmax(1)
        errors.scatter_add_(1, own, torch.ones_like(errors))
        sums += torch.stack([errors.sum(0), errors.square().sum(0)]) / rows
    others = scorer.moments(target, logits)
    rest = evidence.num_target - float(evidence.target_counts.sum())
    share = rest / (rest + float(counts.sum()))
    measured = (1 - share) * counts / counts.sum() + share * (others.mean + sums[0])
    # The labels may show no error at all in a class, so the model's own doubt counts too.
    scatter = (sums[1] + others.label_variance) / 2 + 0.5 / max(rows, len(counts))
    variance = scatter * (1 / rows + 1 / rest) + others.variance * (1 / others.rows - 1 / rest)
    return measured, share**2 * variance * evidence.design_effects[1]


def _odds(like: Tensor) -> Tensor:
    return like.new_tensor([RIGHT_ODDS] + [1.0] * (len(SHARE_ERRORS) - 1)).log()


def _combined(
    guess: Tensor, doubt: Tensor, measured: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The mix, its variance, and the belief that `guess` is off by no more than its `doubt`."""
    middle = ((guess + measured) / 2).clamp(1e-6, 1 - 1e-6)
    errors = doubt + guess.new_tensor(SHARE_ERRORS)[:, None] ** 2 * middle * (1 - middle) + 1e-18
    total, gap = errors + noise, measured - guess
    log_evidence = -(gap**2 / total + total.log()).mean(1) * (len(gap) - 1) / 2
    belief = (log_evidence + _odds(gap)).softmax(0)
    means = measured - gap * noise / total
    mean = belief @ means
    variance = belief @ (errors * noise / total + (means - mean) ** 2)
    # The interval reaches toward the labels' own answer, which needs no prior to be right.
    variance = variance + STRETCH * (mean - measured) ** 2
    mean = mean.clamp(min=0)
    return mean / mean.sum(), variance, float(belief[0])


def _recalibration(logits: Tensor, labels: Tensor, design_effect: float) -> tuple[Tensor, Tensor]:
    """The factor and biases [k] that fit `logits` [n, k] to `labels`, averaged over priors."""
    fits = [_fitted(logits, labels, error, 1 / design_effect) for error in LOGIT_ERRORS]
    parameters, log_evidence = (torch.stack(part) for part in zip(*fits, strict=True))
    average = (log_evidence + _odds(logits)).softmax(0) @ parameters
    return (1 + average[0]).clamp(min=0), average[1:]


def _fitted(logits: Tensor, labels: Tensor, error: float, weight: float) -> tuple[Tensor, Tensor]:
    """The most probable [factor − 1, biases] under one prior, and its Laplace evidence."""
    precision = logits.new_full((1 + logits.shape[1],), 2 / error**2)
    precision[0] = (SCALE_ERROR * min(error, 1.0)) ** -2
    truth = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)

    def loss(parameters: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (logits * (1 + parameters[0]) + parameters[1:]).log_softmax(1)
        return precision @ parameters**2 / 2 - weight * (log_probs * truth).sum(), log_probs.exp()

    parameters = torch.zeros_like(precision)
    value, probs = loss(parameters)
    for _ in range(MOST_STEPS):
        errors, apart = probs - truth, logits - (probs * logits).sum(1, keepdim=True)
        gradient = weight * torch.cat([(errors * logits).sum()[None], errors.sum(0)])
        gradient += precision * parameters
        # Twice the diagonal bounds the biases' Hessian, so a step costs O(nk) for any k.
        diagonal, cross = weight * (probs * (1 - probs)).sum(0), weight * (probs * apart).sum(0)
        bound = 2 * diagonal + precision[1:]
        schur = weight * (probs * apart**2).sum() + precision[0] - cross @ (cross / bound)
        first = (gradient[0] - cross @ (gradient[1:] / bound)) / schur
        step = torch.cat([first[None], (gradient[1:] - cross * first) / bound])
        if step @ gradient < 1e-3:
            break
        for length in (0.5**power for power in range(30)):
            trial = loss(parameters - length * step)
            if trial[0] < value:
                parameters, (value, probs) = parameters - length * step, trial
                break
    classes = len(diagonal)  # k biases have k − 1 degrees of freedom
    biases = (diagonal * classes / (classes - 1) / precision[1:]).log1p().mean() * (classes - 1)
    return parameters, -value - (biases + (schur / precision[0]).log()) / 2


def labels_to_halve(scorer: Scorer, found: Explanation) -> int | None:
    """How many random target labels would alone quarter the variance of `found`.

    None if all of them would not: the rows' own mix differs from the population's by chance.
    """
    assert scorer.evidence.target is not None
    corrected = scorer.moments(scorer.evidence.target, found.logits, FIT_VALUES)
    rows = scorer.evidence.effective_target_rows
    scatter, mix = float(corrected.label_variance.sum()), corrected.mean
    room = float(found.posterior.variance.sum() / 4 - (mix * (1 - mix)).sum() / rows)
    return max(10, math.ceil(scatter / (room + scatter / rows))) if room > 0 else None
