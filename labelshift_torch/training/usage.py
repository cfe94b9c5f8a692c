"""What a validation step does with its outputs and its batch: evidence where shapes are not."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .batches import Path, tensors
from .interception import LOSS_NAMES, Provenance, value_sources
from .isolation import Replaced


class Output(NamedTuple):
    """One tensor of one outermost module call."""

    site: str
    occurrence: int
    path: Path


Outputs = frozenset[Output]


class Usage:
    """Each set of outputs went into one value together."""

    def __init__(self) -> None:
        self.compared: set[Path] = set()  # parts of the batch that predictions were scored against
        self.read: set[Path] = set()  # parts of the batch that the step itself worked on
        self.fed: set[Path | Output] = set()  # what went into a model
        self.scored: set[Outputs] = set()  # compared with a part of the batch
        self.predicted: set[Outputs] = set()  # turned into classes, or returned
        self.blended: set[Outputs] = set()
        self.losses: Counter[Outputs] = Counter()  # the factor of each in the step's total loss

    @property
    def heaviest(self) -> set[Outputs]:
        most = max(self.losses.values(), default=0)
        return {outputs for outputs, factor in self.losses.items() if factor >= 0.99 * most}


def follows_logits(part: nn.Module) -> bool:
    return isinstance(part, nn.Softmax | nn.Sigmoid) or type(part).__module__.startswith(
        ("torchmetrics", "torch.nn.modules.loss")
    )


def usage_of(module: nn.Module, batch: Any, step: Callable[[], Any]) -> Usage:
    flow = _Flow(batch)
    with ExitStack() as stack:
        for name, part in module.named_modules():
            if not follows_logits(part):
                stack.enter_context(Replaced(part, "forward", flow.watching(name, part.forward)))
        # Outside a validation run the step's bookkeeping may fail; what came before still tells.
        with suppress(Exception), flow:
            for returned in tensors(step()).values():
                if returned.ndim:
                    flow.usage.predicted.add(flow.outputs_in(returned))
                    flow.usage.read |= flow.parts_in([returned])
    return flow.usage


class _Flow(TorchFunctionMode):
    """Follows batch parts and model outputs through the step's own operations."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.usage = Usage()
        self._origins: dict[int, frozenset[Any]] = {}
        self._factors: dict[int, dict[Outputs, float]] = {}
        self._held: list[Tensor] = []  # so that no id is reused
        self._occurrences: Counter[str] = Counter()
        self._depth = 0
        for path, part in tensors(batch).items():
            self._mark(part, frozenset([path]))

    def _mark(self, tensor: Tensor, origins: frozenset[Any]) -> None:
        self._origins[id(tensor)] = origins
        self._held.append(tensor)

    def _origins_of(self, *values: Tensor) -> frozenset[Any]:
        return frozenset().union(*(self._origins.get(id(value), ()) for value in values))

    def outputs_in(self, *values: Tensor) -> Outputs:
        return frozenset(o for o in self._origins_of(*values) if isinstance(o, Output))

    def parts_in(self, values: list[Tensor]) -> frozenset[Path]:
        """The batch parts behind those of `values` that owe nothing to a model."""
        return self._origins_of(*(value for value in values if not self.outputs_in(value)))

    def watching(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward, updated=())
        def watching(*args: Any, **kwargs: Any) -> Any:
            occurrence = self._occurrences[name]
            self._occurrences[name] += 1
            self._depth += 1
            try:
                output = forward(*args, **kwargs)
            finally:
                self._depth -= 1
            if not self._depth:
                self.usage.fed |= self._origins_of(*tensors([*args, *kwargs.values()]).values())
                for path, part in tensors(output).items():
                    self._mark(part, frozenset([Output(name, occurrence, path)]))
            return output

        return watching

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._depth or func in Provenance.SHAPE_ONLY:
            return result
        sources = value_sources(func, args, kwargs)
        written = tensors(args[0] if func is Tensor.__setitem__ else result).values()
        if written and (origins := self._origins_of(*sources)):
            name = getattr(func, "__name__", "").strip("_")
            self._note(name, sources)
            self._follow_losses(name, args, sources, result)
            for part in written:
                self._mark(part, origins)
        return result

    def _note(self, name: str, sources: list[Tensor]) -> None:
        usage, outputs = self.usage, self.outputs_in(*sources)
        parts = self.parts_in(sources)
        usage.read |= parts
        is_real = any(part.is_floating_point() for part in sources)
        # Confusion counts are made from labels · K + predictions.
        scores = name in ("eq", "ne") or (name == "add" and not is_real)
        if outputs and parts and (scores or name in LOSS_NAMES):
            usage.compared |= parts
            if scores:
                usage.scored.add(outputs)
        if name in ("argmax", "topk"):
            usage.predicted.add(outputs)
        if name in ("add", "iadd", "stack") and is_real and sources[0].ndim and len(outputs) > 1:
            usage.blended.add(outputs)

    def _follow_losses(self, name: str, args: Any, sources: list[Tensor], result: Any) -> None:
        factors: Any = Counter()
        for source in sources:
            factors.update(self._factors.get(id(source), {}))
        if name in LOSS_NAMES:
            factors = Counter({self.outputs_in(*sources): 1})
        elif factors and name in ("mul", "rmul", "imul", "div", "truediv", "itruediv"):
            for other in args:
                if id(other) not in self._factors and torch.as_tensor(other).numel() == 1:
                    scale = 1 / (float(other) or 1) if "div" in name else float(other)
                    factors = Counter({key: value * scale for key, value in factors.items()})
        if factors:
            self._factors[id(result)] = factors
            if len(factors) > 1 and len(factors) >= len(self.usage.losses):
                self.usage.losses = factors
            elif name in LOSS_NAMES:
                self.usage.losses.setdefault(next(iter(factors)), 1)
