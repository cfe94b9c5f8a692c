"""Weighting rows by scaling their gradient at the logits, which suits any sum over rows."""

from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Node = Any  # of the autograd graph


def upstream(start: Node, stops: Container[Node]) -> set[Node]:
    """The nodes that a backward pass from `start` reaches, if it goes no further than `stops`."""
    seen, pending = set(), [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node not in stops:
                pending += [parent for parent, _ in node.next_functions]
    return seen


def first_fork(start: Node, stops: Container[Node]) -> Node:
    """The first of `stops`, or else the last node, that all gradient from `start` goes through."""
    while start not in stops:
        parents = [parent for parent, _ in start.next_functions if parent is not None]
        if len(parents) != 1:
            break
        (start,) = parents
    return start


def scale_gradient(edge: GradientEdge, factors: Tensor) -> Any:
    """In each backward pass, multiply the gradient at `edge` by `factors`. Returns a handle."""
    return _edit_gradient(edge, lambda gradient: gradient * factors)


def replace_gradient(edge: GradientEdge, loss: Tensor, gradient: Tensor) -> None:
    """In the backward pass from `loss`, `edge` gets `gradient`, under the loss's own scale."""
    scales: list[Tensor] = []
    loss.register_hook(scales.append)
    _edit_gradient(edge, lambda own: gradient * scales.pop().reshape(()) if scales else own)


def scale_own_gradients(loss: Tensor, scaled: list[tuple[GradientEdge, Tensor, set[Node]]]) -> None:
    """As `scale_gradient` for each edge and its factors, but what reaches the edge from `loss`
    through its set of nodes is left alone, since that has its weights already.

    The rest is found by a backward pass of its own, from the loss to the edge only.
    """
    own: dict[int, Tensor] = {}
    is_measuring = False

    def measure(scale: Tensor) -> None:
        nonlocal is_measuring
        if not is_measuring:
            is_measuring = True
            for place, (edge, _, blocked) in enumerate(scaled):
                with ExitStack() as hooks:
                    for node in blocked:
                        hooks.enter_context(node.register_prehook(_blocked))
                    (own[place],) = torch.autograd.grad(loss, [edge], scale, retain_graph=True)
            is_measuring = False
            handle.remove()  # or the graph would hold itself

    def edit(place: int, factors: Tensor, gradient: Tensor) -> Tensor:
        is_due = place in own and not is_measuring
        return gradient + (factors - 1) * own.pop(place) if is_due else gradient

    for place, (edge, factors, _) in enumerate(scaled):
        _edit_gradient(edge, partial(edit, place, factors))
    handle = loss.register_hook(measure)  # only then is the loss's scale known, as under float16


def _blocked(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if part is None else torch.zeros_like(part) for part in gradients)


def _edit_gradient(edge: GradientEdge, edit: Any) -> Any:
    index = edge.output_nr  # the hook must not hold its own node, or the graph would never be freed

    def hook(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if (gradient := gradients[index]) is None:
            return None
        return (*gradients[:index], edit(gradient).to(gradient.dtype), *gradients[index + 1 :])

    return edge.node.register_prehook(hook)


class WithScaledGradient(torch.autograd.Function):
    """The identity, whose gradient is multiplied by `factors`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient * ctx.saved_tensors[0]).to(gradient.dtype), None
