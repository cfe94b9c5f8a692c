"""One call of torch's cross_entropy, nll_loss or a binary cross-entropy."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from .score_form import ScoreForm


class LossCall:
    """Its arguments by name, as torch hands them to a `TorchFunctionMode`."""

    def __init__(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        self.name, self.function, self.options = function.__name__, function, dict(kwargs)
        if self.name == "linear_cross_entropy":
            args = (
                functional.linear(args[0], args[1], self.options.pop("linear_bias", None)),
                args[2],
            )
            unset = [key for key, value in kwargs.items() if value is None or key == "options"]
            self.options = {k: v for k, v in self.options.items() if k not in unset}
            self.function = functional.cross_entropy
        self.input: Tensor = args[0]
        self.target: Tensor = args[1]
        self.binary = self.name.startswith("binary")
        self.soft = self.binary or self.target.is_floating_point()
        self.class_dim = 1 if self.input.ndim > 1 else 0
        self.ignore_index: int = self.options.get("ignore_index", -100)
        average, reduce = self.options.pop("size_average", None), self.options.pop("reduce", None)
        if average is not None or reduce is not None:  # deprecated, and they win
            older = "none" if reduce is False else "sum" if average is False else "mean"
            self.options["reduction"] = older
        self.reduction: str = self.options["reduction"]

    @property
    def form(self) -> ScoreForm:
        if self.binary:
            return ScoreForm((), None, 2, "logits" if "logits" in self.name else "probabilities")
        return ScoreForm((), self.class_dim, self.input.shape[self.class_dim])

    def run(self, target: Tensor | None = None, **changes: Any) -> Tensor:
        options = {**self.options, **changes}
        return self.function(self.input, self.target if target is None else target, **options)
