"""What a step's tape shows of a loss that is not torch's, between the logits and the labels."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..tracing.score_form import ScoreForm
from ..tracing.tape import Output, Tape, tensors_among
from .losses import adjustment

_ELEMENTWISE = {"mul", "div", "add", "sub", "neg", "float", "double", "to", "clone", "contiguous"}


def learnt_rescalings(
    tape: Tape, outputs: Mapping[Output, Tensor]
) -> Iterator[tuple[Output, Tensor]]:
    """Each tensor that is one of `outputs` under a learnt scale or bias, such as a temperature.

    Its rows must be weighted there, since the parameter's gradient is a sum over them.
    """
    sources = {id(part): key for key, part in outputs.items()}
    for operation in tape.operations:
        if operation.name.strip("_").removeprefix("true") not in _ELEMENTWISE:
            continue
        operands, result = tensors_among(operation.args), operation.result
        own = [part for part in operands if id(part) in sources and part.shape == result.shape]
        if len(own) == 1:
            sources[id(result)] = key = sources[id(own[0])]
            if result is not own[0] and any(
                part.requires_grad and not tape.origins(part).outputs for part in operands
            ):
                yield key, result


def are_mixed(rows: Tensor) -> bool:
    """Whether soft labels [n, K] name two classes in some row, beyond label smoothing."""
    if rows.ndim == 1 or not rows.is_floating_point():
        return False
    return bool((rows.topk(2).values[:, 1] > rows.amin(1) + 1e-3).any())


def adjusted_gradient(
    tape: Tape, loss: Tensor, scores: Tensor, form: ScoreForm, weights: Tensor
) -> Tensor | None:
    """That of `loss` at `scores`, had they had log β taken off; None if it cannot be replayed."""
    with torch.enable_grad():
        leaf = scores.detach().requires_grad_()
        try:
            again = tape.replayed({id(scores): form.shifted(leaf, adjustment(weights))})[id(loss)]
            return torch.autograd.grad(again, leaf)[0]
        except (RuntimeError, IndexError, KeyError):  # as when shapes follow the values
            return None
