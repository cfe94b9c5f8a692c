"""The callback's arguments, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.inputs import INPUTS, check_choice
from ..estimators.names import as_estimator
from .weighting import adjusts_logits


@dataclass(frozen=True)
class Settings:
    """`LabelShiftCallback` documents each field."""

    target: Any
    method: Any
    reweight: bool | str
    correct: bool
    shrink: bool
    check: str
    track: bool
    every: int | None
    max_target_rows: int | None
    source_loader: int
    train_prior: Any
    logits_fn: Callable[[Any, Any], Any] | None
    labels_fn: Callable[[Any], Any] | None
    mask_fn: Callable[[Any], Any] | None
    inputs: str | None
    class_names: Sequence[str] | None
    seed: int

    def __post_init__(self) -> None:
        as_estimator(self.method)
        adjusts_logits(self.reweight)
        check_choice(self.check, "check", ("warn", "hold", "off"))
        if self.inputs is not None:
            check_choice(self.inputs, "inputs", INPUTS[:2])
        for name in ("every", "max_target_rows"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise ValueError(f"{name} must be a positive whole number or None; got {value!r}")
        for name in ("logits_fn", "labels_fn", "mask_fn"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise ValueError(f"{name} must be a function or None; got {value!r}")
        readable = hasattr(self.target, "__iter__") or hasattr(self.target, "__getitem__")
        if self.target is not None and (isinstance(self.target, str) or not readable):
            raise ValueError(
                "target must be a loader or other iterable of batches, a Dataset, or a tensor of "
                f"rows; got {type(self.target).__name__}"
            )
