"""What the callback sends to Lightning's loggers."""

import time
from importlib.util import find_spec
from typing import Any

import torch

from .damping import effective_sample_size
from .memory import Memory

PREFIX = "label_shift"
FIRST_FIGURES = 60.0  # seconds into a fit


def metrics(memory: Memory) -> dict[str, float]:
    estimate, weights = memory.estimate, memory.weights
    assert estimate is not None and weights is not None
    source = estimate.source_prior.to(weights.device)
    values = {
        "total_variation": (estimate.target_prior - estimate.source_prior).abs().sum() / 2,
        "weight_min": weights.min(),
        "weight_max": weights.max(),
        "effective_sample_size": effective_sample_size(weights, source),
        "condition_number": estimate.condition_number,
    }
    largest = torch.finfo(torch.float32).max  # a singular matrix's is infinite
    return {f"{PREFIX}/{k}": min(float(v), largest) for k, v in values.items() if v is not None}


class Figures:
    """Sends the plots to TensorBoard loggers: in mid-run, only as often as costs 1% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + FIRST_FIGURES

    def send(self, trainer: Any, memory: Memory, final: bool) -> None:
        start = time.monotonic()
        if (final or start >= self._due) and (writers := _tensorboard_writers(trainer)):
            _draw(writers, memory, trainer.global_step)
            self._due = start + 100 * (time.monotonic() - start)


def _draw(writers: list[Any], memory: Memory, step: int) -> None:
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
            writer.add_figure(f"{PREFIX}/{name}", figure, step, close=False)


def _tensorboard_writers(trainer: Any) -> list[Any]:
    if not trainer.is_global_zero or find_spec("matplotlib") is None:
        return []
    return [
        logger.experiment
        for logger in trainer.loggers
        if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
    ]
