"""What a Trainer knows of its run: the loaders, their limits, and how far training has come."""

import copy
import weakref
from typing import Any, NamedTuple

import torch

from ...engine.loaders import batch_limit, is_indexed, separate_loaders
from ...tracing.isolation import own_randomness
from .host import overrides
from .internals import prepared_validation_loaders


def finite(batches: float) -> int | None:
    return None if batches == float("inf") else int(batches)


class Loaders(NamedTuple):
    loaders: list[Any]
    limits: list[int | None]  # of batches
    combined: Any = None  # the CombinedLoader that nests their batches, if one does


class ValidationData:
    """Finds the validation loaders, and remembers them for the same Trainer's later runs."""

    def __init__(self) -> None:
        self._last: tuple[Any, Loaders] | None = None  # a Trainer, weakly, and its loaders

    def of(self, trainer: Any, device: torch.device) -> Loaders:
        if trainer.state.fn in ("fit", "validate"):
            loaders, combined = prepared_validation_loaders(trainer)
            found = Loaders(loaders, list(map(finite, trainer.num_val_batches)), combined)
            if not loaders:
                return found
        elif self._last is not None and self._last[0]() is trainer:
            return self._last[1]
        else:
            with own_randomness(0, device):
                given = declared_loader(trainer, "val_dataloader", ("validate", "fit"))
            limit = trainer.limit_val_batches
            loaders = [] if given is None or limit == 0 else separate_loaders(given)
            found = Loaders(loaders, [batch_limit(loader, limit) for loader in loaders])
        self._last = weakref.ref(trainer), found
        return found


def default_target(trainer: Any, seed: int, device: torch.device) -> tuple[Any, int | float | None]:
    """The predict loader, else the test loader, and the number or share of its batches."""
    failure = None
    for stage in ("predict", "test"):
        limit = getattr(trainer, f"limit_{stage}_batches")
        try:
            with own_randomness(seed, device):
                loader = declared_loader(trainer, f"{stage}_dataloader", (stage,))
        except Exception as error:  # as a base class does that has no data to predict
            failure = failure or error
        else:
            if loader is not None and limit:
                return loader, limit
    raise ValueError(
        "LabelShiftCallback has no target rows. Pass target=your_unlabelled_loader, or define "
        "predict_dataloader or test_dataloader on the module or datamodule."
    ) from failure


def progress(trainer: Any) -> tuple[float, float]:
    """The share of training that is done, and its length in epochs; outside training, zeros."""
    if trainer.state.fn != "fit":
        return 0, 0
    if (batches := finite(trainer.num_training_batches)) is None:  # a stream
        epochs = trainer.max_epochs if trainer.max_epochs > 0 else float("inf")
        by_steps = trainer.global_step / trainer.max_steps
        return max(by_steps, (trainer.current_epoch + trainer.is_last_batch) / epochs), epochs
    steps = trainer.estimated_stepping_batches
    return trainer.global_step / steps, steps / -(-batches // trainer.accumulate_grad_batches)


def declared_loader(trainer: Any, hook: str, stages: tuple[str, ...]) -> Any:
    """What the datamodule or else the module returns from `hook`, or None if neither has it.

    Its data may be built only in `setup`, which is then run for each of `stages` on a copy.
    """
    owner = next(
        (o for o in (trainer.datamodule, trainer.lightning_module) if overrides(o, hook)), None
    )
    if owner is None:
        return None
    failures = []
    for stage in (None, *stages):
        try:
            stand_in = owner if stage is None else _shallow_copy(owner)
            if stage is not None:
                stand_in.setup(stage)
            found = getattr(stand_in, hook)()
            for loader in filter(is_indexed, separate_loaders(found)):
                len(loader.dataset)  # raises if that is still None
            return found
        except Exception as error:
            failures.append(error)
    raise failures[1]


def _shallow_copy(owner: Any) -> Any:
    """So that `setup` cannot replace the layers or splits that are being trained on."""
    clone = object.__new__(type(owner))
    for name, value in vars(owner).items():
        vars(clone)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    return clone
