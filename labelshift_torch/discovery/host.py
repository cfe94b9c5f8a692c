"""How a framework runs a model on a batch. The base class runs a plain module by itself."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..core.inputs import INPUTS, check_choice
from ..tracing.isolation import modes_kept
from ..tracing.nested import children, is_label_name, tensors, with_part


@dataclass(frozen=True)
class Hints:
    """What the user has said of the logits and labels; `LabelShiftCallback` documents each."""

    logits_fn: Callable[[Any, Any], Any] | None = None
    labels_fn: Callable[[Any], Any] | None = None
    mask_fn: Callable[[Any], Any] | None = None
    inputs: str | None = None

    def __post_init__(self) -> None:
        if self.inputs is not None:
            check_choice(self.inputs, "inputs", INPUTS[:2])
        for name in ("logits_fn", "labels_fn", "mask_fn"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ValueError(f"{name} must be a function or None; got {value!r}")


class Host:
    step_name = "the model's forward"
    batch_limit: int | None = None  # of each pass, as in a trial run
    compiler: Any = None  # if the framework compiles the module from outside

    def __init__(self, module: nn.Module) -> None:
        is_wrapped = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
        self.module: nn.Module = module.module if is_wrapped else module  # type: ignore[assignment]

    @property
    def class_names(self) -> list[str] | None:
        """Those of a Hugging Face model's configuration, if someone has set them."""
        names = getattr(getattr(self.module, "config", None), "id2label", None) or {}
        is_named = len(names) > 1 and names.get(0) != "LABEL_0"
        return [names[index] for index in sorted(names)] if is_named else None

    @property
    def device(self) -> torch.device:
        return next(chain(self.module.parameters(), self.module.buffers()), torch.empty(0)).device

    def prepared(self, batch: Any) -> Any:
        """`batch` as a step gets it."""
        for path, part in tensors(batch).items():
            if part.device != self.device:
                batch = with_part(batch, path, part.to(self.device))
        return batch

    def changes_batches(self) -> bool:
        """Whether `prepared` does more than move a batch."""
        return False

    def step(self, batch: Any, batch_idx: int) -> Any:
        """Evaluate a batch."""
        return self.forward(batch)

    def forward(self, batch: Any) -> Any:
        """Call the module on as many of the batch's inputs as it needs, by name where it can."""
        parameters = inspect.signature(self.module.forward).parameters
        parts = {k: v for k, v in children(batch).items() if not is_label_name(k) and v is not None}
        if named := {key: part for key, part in parts.items() if key in parameters}:
            return self.module(**named)
        if not isinstance(batch, (list, tuple, Mapping)):
            return self.module(batch)
        needed = sum(
            p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters.values()
        )
        inputs = [part for part in parts.values() if isinstance(part, Tensor) or children(part)]
        if isinstance(batch, Mapping):  # ids and labels have the fewest dimensions
            inputs.sort(key=lambda part: -part.ndim if isinstance(part, Tensor) else 0)
        elif inputs and isinstance(inputs[0], Mapping) and parameters.keys() & inputs[0].keys():
            return self.module(**inputs[0])
        return self.module(*inputs[: max(needed, 1)])

    def precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The state of a validation run."""
        with modes_kept(self.module):
            self.module.eval()
            yield

    def shown(self, batches: Iterable[Any], name: str) -> Iterable[Any]:
        """`batches`, with a progress bar if the framework shows such things."""
        return batches
