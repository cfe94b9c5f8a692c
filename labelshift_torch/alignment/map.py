"""The map that undoes a change of the inputs, as far as a classifier's outputs show it."""

import torch
from torch import Tensor, nn

from ..core.storage import State


class Alignment(nn.Module):
    """Shifts and scales each class's calibrated log-likelihood, relative to the row's mean.

    The buffers are [K]. `averaged` weighs the classes in that mean: those with validation rows.
    """

    scale: Tensor
    shift: Tensor
    averaged: Tensor

    def __init__(self, scale: Tensor, shift: Tensor, averaged: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)
        self.register_buffer("averaged", averaged)

    @classmethod
    def of_known(cls, scale: Tensor, shift: Tensor, known: Tensor) -> "Alignment":
        """From `scale` and `shift` [k] for the classes that the mask `known` [K] marks."""
        whole = known.to(scale.dtype)
        return cls(
            torch.ones_like(whole).masked_scatter(known, scale),
            torch.zeros_like(whole).masked_scatter(known, shift),
            whole / whole.sum(),
        )

    def forward(self, log_likelihood: Tensor) -> Tensor:
        scale, shift, averaged = (
            part.to(log_likelihood) for part in (self.scale, self.shift, self.averaged)
        )
        return (log_likelihood - (log_likelihood * averaged).sum(1, keepdim=True)) * scale + shift


def alignment_state(alignment: Alignment | None) -> State | None:
    return None if alignment is None else dict(alignment.state_dict())


def alignment_from_state(state: State | None) -> Alignment | None:
    return None if state is None else Alignment(**state)
