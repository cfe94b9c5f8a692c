"""First and second derivatives of a calibration's likelihood with respect to its parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.numerics import exp_in_place
from .family import Family, Piece


class Derivatives(NamedTuple):
    """Of Σ_i log Σ_k mix[k] L[i, k].

    The curvature is block diagonal: one whole block or, for cut rows, a whole block for the shared
    parameters and a diagonal one for the biases.
    """

    value: Tensor
    slope: Tensor
    curvature: list[Tensor]


def observed(family: Family, piece: Piece) -> Tensor:
    """Σ_i ∂ log L[i, label_i] / ∂ parameters, which does not depend on them."""
    rows, labels = piece.rows, piece.rows.labels
    assert labels is not None
    shared = [rows.at_labels(table).sum(dtype=torch.float64)[None] for table in piece.shared]
    own = shared[0].new_ones(len(rows), 1)
    if piece.own is not None:
        every = piece.own.expand(-1, -1, family.num_classes)
        own = torch.cat([own, every[torch.arange(len(rows), device=own.device), :, labels]], 1)
    by_class = own.new_zeros(family.num_classes, own.shape[1]).index_add_(0, labels, own)
    return torch.cat([*shared, by_class.mT.flatten()])


def derivatives(
    family: Family, pieces: list[Piece], parameters: Tensor, mix: Tensor, only_biases: bool = False
) -> Derivatives:
    """With `only_biases`, the last block holds only the biases' rows: how posteriors respond."""
    bias = parameters[family.biases] + mix.log()
    top = bias.max()
    weights = (bias - top).clamp(min=-60).exp()
    value, slope, curvature = _of_piece(family, pieces[0], parameters, weights, only_biases)
    for piece in pieces[1:]:
        more = _of_piece(family, piece, parameters, weights, only_biases)
        value, slope = value + more.value, slope + more.slope
        for block, part in zip(curvature, more.curvature, strict=True):
            block += part
    return Derivatives(value + top * sum(len(piece.rows) for piece in pieces), slope, curvature)


def _of_piece(
    family: Family, piece: Piece, parameters: Tensor, weights: Tensor, only_biases: bool
) -> Derivatives:
    """The curvature is Σ_i E[f fᵀ] − E[f] E[f]ᵀ, of the features f under each row's posterior."""
    logs = family.logs(piece, parameters)
    spread = piece.rows.spread(weights).to(logs.dtype)
    peak = logs.add_(spread.log()).amax(1, keepdim=True)
    posterior = exp_in_place(logs.sub_(peak).clamp_(min=-40))
    total = posterior.sum(1, keepdim=True)
    posterior.mul_(total.reciprocal())
    value = total.log_().add_(peak).sum(dtype=torch.float64)

    means = [torch.linalg.vecdot(posterior, table) for table in piece.shared]
    centred = [table - mean[:, None] for table, mean in zip(piece.shared, means, strict=True)]
    weighted = [posterior * table for table in centred]
    corner = torch.stack([(left * right).sum() for left in weighted for right in centred])
    corner = corner.view(len(means), -1).double()
    slope = torch.stack(means).sum(1, dtype=torch.float64)

    if family.cut:
        table, ones = posterior.div_(spread).double(), weights.new_ones(len(posterior))
        counts = piece.rows.column_sums(table, ones) * weights
        squares = piece.rows.column_sums(table.square_(), ones) * weights**2
        return Derivatives(value, torch.cat([slope, counts]), [corner, (counts - squares).relu()])
    counts, cross, block = _class_parts(posterior, weighted, piece.own, only_biases)
    whole = torch.cat([cross.mT[: len(block)], block], 1).double()
    if not only_biases:
        whole = torch.cat([torch.cat([corner, cross], 1), whole])
    return Derivatives(value, torch.cat([slope, counts]), [whole])


def _class_parts(
    posterior: Tensor, weighted: list[Tensor], own: Tensor | None, only_biases: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For the classes' parameters: the slope, and the curvature with the shared ones and alone."""
    classes = posterior.shape[1]
    if own is None:
        expected, cross = posterior, torch.stack([table.sum(0) for table in weighted])
    else:
        own = torch.cat([torch.ones_like(own[:, :1]), own], 1)
        expected = (own * posterior[:, None]).flatten(1)
        cross = torch.stack([torch.einsum("nk,ndk->dk", t, own).flatten() for t in weighted])
    counts = expected.sum(0)
    within = counts.view(1, -1, classes)
    if own is not None and not only_biases:
        within = torch.einsum("ndk,nek->dek", expected.unflatten(1, (-1, classes)), own)
    block = ((posterior if only_biases else expected).mT @ expected).neg_()
    block.view(-1, classes, within.shape[1], classes).diagonal(dim1=1, dim2=3).add_(within)
    return counts, cross, block
