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
    largest = torch.finfo(torch.float32).max  # a singular matrix's condition number is infinite
    return {f"label_shift/{k}": min(float(v), largest) for k, v in values.items() if v is not None}


def _mean_by_mix(rows: Rows, values: Tensor, mix: Tensor) -> float:
    """The mean of `values` [n] over labelled rows, had their classes come in `mix` [K]."""
    counts = rows.label_counts()
    mix = mix.to(counts.device).double() * (counts > 0)
    sums = class_counts(rows.labels, rows.num_classes, values)  # type: ignore[arg-type]
    return float(mix @ (sums / counts.clamp(min=1)) / mix.sum())


def weights_in_words(reweighter: "Reweighter") -> str:
    weights, names = reweighter.weights, reweighter.required().class_names
    if not reweighter.reweight or weights is None:
        return "Training is not reweighted."
    shown = sorted((weights - 1).abs().argsort(descending=True)[:MOST_LISTED].tolist())
    listing = ", ".join(
        f"{ascii(names[k])[1:-1] if not names[k].isprintable() else names[k]} {weights[k]:.2f}"
        for k in shown
    )
    notes = [
        f"The loss uses these weights: {listing}{', ...' * (len(shown) < len(names))}.",
        "They are held, since more than the class mix has changed." * reweighter.held,
        "The loss already balances the classes, and they allow for that."
        * (reweighter.balancing > 0),
    ]
    return textwrap.fill(" ".join(filter(None, notes)), 100)
