"""The engine's state as figures for logs, and in words."""

import textwrap
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.rows import Rows
from ..results.estimate import Estimate
from .policy import effective_sample_size

if TYPE_CHECKING:
    from .reweighter import Reweighter

MOST_LISTED = 30
HELD = 0.9  # of an estimate's trust; above it the fall-back is too slight to speak of


def metrics(estimate: Estimate, weights: Tensor | None, rows: Rows | None) -> dict[str, float]:
    """The loss and accuracy are of the validation `rows`, had they the mix that is trained for."""
    weights = estimate.weights if weights is None else weights
    values: dict[str, Any] = {
        "total_variation": (estimate.target_prior - estimate.source_prior).abs().sum() / 2,
        "weight_min": weights.min(),
        "weight_max": weights.max(),
        "effective_sample_size": effective_sample_size(
            weights, estimate.source_prior.to(weights.device)
        ),
        "condition_number": estimate.condition_number,
    }
    if rows is not None:
        own, mix = rows.at_labels(rows.values), weights * estimate.source_prior.to(weights.device)
        values["val_loss"] = _mean_by_mix(rows, -own, mix)
        values["val_accuracy"] = _mean_by_mix(rows, own >= rows.values.amax(1), mix)
        expected = estimate.performance()
        values.update(target_accuracy=expected.accuracy, target_macro_f1=expected.macro_f1)
    largest = torch.finfo(torch.float32).max  # a singular matrix's condition number is infinite
    return {f"label_shift/{k}": min(float(v), largest) for k, v in values.items() if v is not None}


def _mean_by_mix(rows: Rows, values: Tensor, mix: Tensor) -> float:
    """The mean of `values` [n] over labelled rows, had their classes come in `mix` [K]."""
    counts = rows.label_counts()
    mix = mix.to(counts.device).double() * (counts > 0)
    sums = class_counts(rows.labels, rows.num_classes, values)  # type: ignore[arg-type]
    return float(mix @ (sums / counts.clamp(min=1)) / mix.sum())


def after_rejection(estimate: Estimate, check: str) -> str:
    if check != "hold":
        return "The weights may be off."
    if estimate.trust < 1 - HELD:
        return "The weights are held at 1 or near it."
    if estimate.trust >= HELD:
        return "The weights allow for that as far as they can, and may be off."
    return f"The weights are held back to {estimate.trust:.0%} of the shift, and may be off."


def weights_in_words(reweighter: "Reweighter") -> str:
    weights, estimate = reweighter.weights, reweighter.required()
    names = estimate.class_names
    if not reweighter.reweight or weights is None:
        return "Training is not reweighted."
    shown = sorted((weights - 1).abs().argsort(descending=True)[:MOST_LISTED].tolist())
    listing = ", ".join(
        f"{ascii(names[k])[1:-1] if not names[k].isprintable() else names[k]} {weights[k]:.2f}"
        for k in shown
    )
    notes = [
        f"The loss uses these weights: {listing}{', ...' * (len(shown) < len(names))}.",
        "They are held back, since more than the class mix has changed." * (estimate.trust < HELD),
        "They are held back until the model has learnt more." * (reweighter.readiness < 1),
        "The loss already balances the classes, and they allow for that."
        * (reweighter.balancing > 0),
    ]
    return textwrap.fill(" ".join(filter(None, notes)), 100)
