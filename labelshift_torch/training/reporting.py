"""What the callback sends to Lightning's loggers."""

from importlib.util import find_spec
from typing import Any

import torch

from .memory import Memory

PREFIX = "label_shift"


def metrics(memory: Memory) -> dict[str, float]:
    estimate, weights = memory.estimate, memory.weights
    assert estimate is not None and weights is not None
    source = estimate.source_prior.to(weights.device)
    values = {
        "total_variation": (estimate.target_prior - estimate.source_prior).abs().sum() / 2,
        "weight_min": weights.min(),
        "weight_max": weights.max(),
        # Kish's effective sample size, as a share of the training rows.
        "effective_sample_size": (source @ weights).square() / (source @ weights.square()),
        "condition_number": estimate.condition_number,
    }
    largest = torch.finfo(torch.float32).max  # a singular matrix's is infinite
    return {f"{PREFIX}/{k}": min(float(v), largest) for k, v in values.items() if v is not None}


def send_figures(trainer: Any, memory: Memory) -> None:
    """Draw the mix, the weights and the confusion matrix into each TensorBoard logger."""
    if not trainer.is_global_zero or not (writers := _tensorboard_writers(trainer)):
        return
    from .. import plots

    estimate = memory.estimate
    assert estimate is not None
    drawings = {
        "mix": lambda ax: plots.plot_mix(estimate, ax=ax, level=None),
        "weights": lambda ax: plots.plot_weights(
            torch.stack(memory.history), estimate.class_names, ax
        ),
    }
    if estimate.condition_number is not None:
        drawings["confusion"] = lambda ax: plots.plot_confusion(estimate, ax)
    for name, draw in drawings.items():
        figure = plots.new_figure()
        draw(figure.subplots())
        for writer in writers:
            writer.add_figure(f"{PREFIX}/{name}", figure, trainer.global_step, close=False)


def _tensorboard_writers(trainer: Any) -> list[Any]:
    if find_spec("matplotlib") is None:
        return []
    return [
        logger.experiment
        for logger in trainer.loggers
        if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
    ]
