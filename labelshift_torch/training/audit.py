"""A close look at one training step: are the right losses weighted, and do they train?"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .interception import Provenance
from .losses import LossCall

# Operations between a model's logits and a loss function's input.
_PASSING = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Clone",
    "ToCopy", "LogSoftmax", "Softmax", "Sigmoid", "LogBackward",
)  # fmt: skip


class Audit:
    """Follows a step's labels to its losses, and its losses to the backward pass."""

    def __init__(self, labels: list[Tensor]) -> None:
        """`labels`: the batch's label tensors; empty where they could not be told."""
        self.provenance = Provenance(labels)
        self._labels = [part.detach().flatten().clone() for part in labels]
        self._losses: list[tuple[LossCall | None, Any]] = []
        self.passed_over = False  # a loss over as many classes, but on other labels
        self.reached = False

    def accepts(self, call: LossCall) -> bool:
        if not self._labels or call.target in self.provenance or self._has_same_values(call.target):
            return True
        self.passed_over |= call.input.requires_grad
        return False

    def _has_same_values(self, target: Tensor) -> bool:
        """Labels that went through NumPy, or were shuffled for mixup by the loader."""
        values = target.detach().flatten().float().sort().values
        return any(torch.equal(values, labels.to(values).sort().values) for labels in self._labels)

    def add(self, call: LossCall | None, loss: Tensor) -> None:
        self._losses.append((call, loss.grad_fn))
        loss.register_hook(lambda _: setattr(self, "reached", True))

    def own_class_weights(self) -> Tensor | None:
        """The class weights [K] that the user gave the loss, if any."""
        for call, _ in self._losses:
            if call is not None and call.binary:
                positive = call.arguments.get("pos_weight")
                if positive is not None and positive.numel() == 1:
                    return torch.tensor([1, float(positive)])
            elif call is not None and call.arguments.get("weight") is not None:
                return call.arguments["weight"].detach().cpu()
        return None

    def check(self, total: Tensor, by_hand: bool, excused: bool) -> None:
        """Inspect the loss that is about to be back-propagated.

        `excused`: the step uses `unweighted`, so its author knows that some terms are.
        """
        calls = [call for call, _ in self._losses if call is not None]
        if not self._labels and _differ_in_logits_and_labels(calls):
            raise RuntimeError(
                "This training step has several losses on different labels, and it cannot be told "
                "which are the class labels. Compute the other losses inside "
                "`with labelshift_torch.unweighted():`."
            )
        graph = _ancestors(total.grad_fn, stop={node for _, node in self._losses})
        bypassed = [call for call in calls if not graph.isdisjoint(_logit_nodes(call.input))]
        remedy = "Compute the whole loss for each row and return "
        remedy += "labelshift_torch.weighted_loss(losses, labels)."
        if not by_hand and any(call.reduction == "none" for call in bypassed):
            raise RuntimeError(
                "The training loss is built from an unreduced cross-entropy and from the logits "
                f"themselves, so only part of it would be reweighted. {remedy}"
            )
        if bypassed and not excused:
            warnings.warn(
                "The class loss is reweighted, but another term on the same logits (distillation, "
                f"Dice, a penalty) is not. To weight it too: {remedy}",
                stacklevel=1,
            )


def warn_if_balanced_twice(class_weights: Tensor, train_prior: Tensor) -> None:
    """β already makes up for the training mix, so class weights that undo it count it twice."""
    plain = train_prior.cpu()
    weighted = plain * class_weights / (plain * class_weights).sum()
    before, after = ((mix - 1 / len(mix)).abs().sum() / 2 for mix in (plain, weighted))
    if before > 0.1 and after < before / 2:
        warnings.warn(
            "The loss has class weights that balance the training set, and β makes up for that "
            "imbalance a second time. Remove them, unless they are real costs of errors.",
            stacklevel=1,
        )


def _differ_in_logits_and_labels(calls: list[LossCall]) -> bool:
    """Mixup shares its logits and auxiliary heads share their labels; a second task neither."""
    return any(
        call.input is not calls[0].input and not torch.equal(call.target, calls[0].target)
        for call in calls
    )


def _logit_nodes(scores: Tensor) -> list[Any]:
    nodes = [] if scores.grad_fn is None else [scores.grad_fn]
    while nodes and nodes[-1].name().startswith(_PASSING):
        parent = nodes[-1].next_functions[0][0]
        if parent is None:
            break
        nodes.append(parent)
    # A node with several outputs, such as a split into heads, is not these logits alone.
    return [node for node in nodes if not node.name().startswith(("Split", "Unbind", "Checkpoint"))]


def _ancestors(start: Any, stop: set[Any]) -> set[Any]:
    seen, pending = set(), [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in stop:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return seen
