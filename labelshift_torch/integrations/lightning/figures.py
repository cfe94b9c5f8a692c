"""Sends the plots to TensorBoard loggers."""

import time
from importlib.util import find_spec
from typing import Any

from ...engine.reweighter import Reweighter

FIRST_FIGURES = 60.0  # seconds into a fit


class Figures:
    """In mid-run, they are sent only as often as costs 1% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + FIRST_FIGURES

    def send(self, trainer: Any, reweighter: Reweighter, final: bool) -> None:
        start = time.monotonic()
        if (final or start >= self._due) and (writers := _tensorboard_writers(trainer)):
            _draw(writers, reweighter, trainer.global_step)
            self._due = start + 100 * (time.monotonic() - start)


def _draw(writers: list[Any], reweighter: Reweighter, step: int) -> None:
    from ... import plots

    estimate = reweighter.required()
    drawings = {
        "mix": lambda ax: plots.plot_mix(estimate, ax=ax, level=None),
        "weights": lambda ax: plots.plot_weights(reweighter.history, estimate.class_names, ax),
    }
    if estimate.condition_number is not None:
        drawings["confusion"] = lambda ax: plots.plot_confusion(estimate, ax)
    for name, draw in drawings.items():
        figure = plots.new_figure()
        draw(figure.subplots())
        for writer in writers:
            writer.add_figure(f"label_shift/{name}", figure, step, close=False)


def _tensorboard_writers(trainer: Any) -> list[Any]:
    if not trainer.is_global_zero or find_spec("matplotlib") is None:
        return []
    return [
        logger.experiment
        for logger in trainer.loggers
        if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
    ]
