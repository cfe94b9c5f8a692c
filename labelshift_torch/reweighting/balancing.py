"""How far a loss already makes up for an uneven training mix.

Class weights, `pos_weight`, rows scaled by hand and balanced softmax all make a loss act as if
class y had the share p(y) f(y). A step is replayed with logits of zero, where nothing else tells
the classes apart. A row of class y then pushes class k's logit down f(y) / f(k) times as hard as
a row of class k pushes y's. The loss balances if f follows a power of 1 / p; all else is a cost.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..core.counts import class_counts
from ..tracing.isolation import own_randomness
from .step_weighting import Logits, StepWeighting

UNEVEN = 1.5  # largest share over smallest; below this, balancing and costs cannot be told apart
# Exponents of 1 / p. Square roots are the mildest balancing in common use. With two classes any
# weights follow some power, so they must go at least half-way.
LEAST, LEAST_OF_TWO, FULL = 0.25, 0.5, 0.9
GOOD_FIT = 0.9  # the share of log f's variance that partial balancing must explain


def class_factors(step: StepWeighting, loss: Tensor) -> tuple[Tensor, Tensor] | None:
    """log f [K] of the running step, up to a constant, and which classes [K] it shows.

    None where the loss is no sum over rows, as Dice is not, or cannot be replayed.
    """
    heads = step.all_logits()
    if not heads:
        return None
    if not any(operation.result is loss for operation in step.operations):
        loss = step.last_loss()  # type: ignore[assignment]
    scores, form, labels, _ = heads[0]
    rows = form.label_rows(labels, scores)
    try:
        gradient, nudged = (_gradient(step, heads, loss, nudge) for nudge in (0.0, 1.0))
    except (RuntimeError, IndexError, KeyError, ValueError):  # as when shapes follow the values
        return None
    half = len(gradient) // 2
    if not torch.allclose(gradient[half:], nudged[half:], 1e-3, 1e-12):
        return None
    if form.class_dim is None:
        gradient = gradient[:, None] * gradient.new_tensor([-1, 1])
    classes = form.num_classes
    rows = rows.where(gradient.ne(0).any(1), -1).cpu()
    gradient, counts = gradient.cpu().double(), class_counts(rows, classes)
    commonest = int(counts.argmax())
    toward = class_counts(rows, classes, gradient[:, commonest]) / counts
    back = gradient[rows == commonest].mean(0)
    factors = (toward / back).log()
    return factors.nan_to_num(0, 0, 0), factors.isfinite()


def _gradient(step: StepWeighting, heads: list[Logits], loss: Tensor, nudge: float) -> Tensor:
    """At the first head, whose first rows are moved by `nudge`."""
    replacements = {}
    for scores, form, labels, part in heads:
        log_probs = torch.zeros(form.positions(scores).numel(), form.num_classes)
        log_probs[: len(log_probs) // 2, 0] = nudge
        if form.inputs == "probabilities" or scores.max() <= 0:
            log_probs = log_probs.log_softmax(1)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        even = form.shaped_like(scores.detach().to(dtype), log_probs.to(scores.device))
        replacements[id(scores)] = even.requires_grad_()
        if part is not None and form.is_one_hot(labels, scores):  # without the loader's mixup
            hard = one_hot(form.label_rows(labels, scores), form.num_classes)
            replacements[id(labels)] = form.shaped_like(labels, hard)
    with own_randomness(0, loss.device):
        again = step.replayed(replacements, unmixed=True)[id(loss)]
    return heads[0].form.rows(torch.autograd.grad(again, replacements[id(heads[0].scores)])[0])


def balancing_exponent(log_factors: Tensor, shown: Tensor, mix: Tensor) -> float | None:
    """γ from 0 to 1 with f ∝ mix^−γ, or None if too few classes are `shown` to tell."""
    rarity, factors = (values[shown] - values[shown].mean() for values in (-mix.log(), log_factors))
    if len(rarity) < min(3, len(mix)) or (rarity.max() - rarity.min()).exp() < UNEVEN:
        return None
    exponent = float(rarity @ factors / (rarity @ rarity))
    if exponent >= FULL:
        return 1.0
    explained = exponent**2 * float(rarity @ rarity) >= GOOD_FIT * float(factors @ factors)
    return exponent if explained and exponent >= (LEAST if len(mix) > 2 else LEAST_OF_TWO) else 0.0
