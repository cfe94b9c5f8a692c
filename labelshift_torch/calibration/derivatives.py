"""First and second derivatives of a calibration's likelihood with respect to its parameters."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.counts import class_counts
from ..core.numerics import exp_in_place
from .family import Chunk, Family, pair_products


class Derivatives(NamedTuple):
    """Of Σ_i log Σ_k mix[k] L[i, k].

    The Hessian is block diagonal: one whole block or, for top-k rows, a whole block for the shared
    parameters and a diagonal one for the biases.
    """

    value: Tensor
    gradient: Tensor
    hessian: list[Tensor]


def observed(family: Family, chunk: Chunk) -> Tensor:
    """Σ_i ∂ log L[i, label_i] / ∂ parameters, which does not depend on them."""
    labels, classes = chunk.rows.labels, family.num_classes
    assert labels is not None
    at_labels = [chunk.rows.at_labels(table).double() for table in chunk.shared]
    parts = [*(values.sum()[None] for values in at_labels), class_counts(labels, classes)]
    if chunk.features is not None:
        sums = parts[0].new_zeros(classes, classes)
        parts.append(sums.scatter_add_(1, labels.expand(classes, -1), chunk.features[1:].double()))
    elif family.kind == "vector":
        parts.append(class_counts(labels, classes, at_labels[0]))
    return torch.cat([part.flatten() for part in parts])


def derivatives(
    family: Family, chunks: list[Chunk], parameters: Tensor, mix: Tensor, only_biases: bool = False
) -> Derivatives:
    """With `only_biases`, the last block holds only the biases' rows: how posteriors respond."""
    weights, top = _class_weights(family, parameters, mix)
    value, gradient, hessian = _of_chunk(family, chunks[0], parameters, weights, only_biases)
    for chunk in chunks[1:]:
        more = _of_chunk(family, chunk, parameters, weights, only_biases)
        value, gradient = value + more.value, gradient + more.gradient
        for block, part in zip(hessian, more.hessian, strict=True):
            block += part
    return Derivatives(value + top * sum(len(chunk.rows) for chunk in chunks), gradient, hessian)


def log_marginal(family: Family, chunks: list[Chunk], parameters: Tensor, mix: Tensor) -> Tensor:
    """The value alone."""
    weights, top = _class_weights(family, parameters, mix)
    values = [_posterior(family, c, parameters, weights)[0] + top * len(c.rows) for c in chunks]
    return torch.stack(values).sum()


def _class_weights(family: Family, parameters: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
    """mix · exp(bias) over its largest entry, and that entry's logarithm."""
    bias = parameters[family.biases] + mix.log()
    top = bias.max()
    return (bias - top).clamp(min=-60).exp(), top


def _posterior(
    family: Family, chunk: Chunk, parameters: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The chunk's value, and its table of posteriors."""
    logs = family.logs(chunk, parameters)
    peak = logs.add_(chunk.rows.spread(weights).to(logs.dtype).log()).amax(1, keepdim=True)
    posterior = exp_in_place(logs.sub_(peak).clamp_(min=-40))
    total = posterior.sum(1, keepdim=True)
    posterior.mul_(total.reciprocal())
    return total.log_().add_(peak).sum(dtype=torch.float64), posterior


def _of_chunk(
    family: Family, chunk: Chunk, parameters: Tensor, weights: Tensor, only_biases: bool
) -> Derivatives:
    """The Hessian is Σ_i E[f fᵀ] − E[f] E[f]ᵀ, of the features f under each row's posterior."""
    value, posterior = _posterior(family, chunk, parameters, weights)
    means = [torch.linalg.vecdot(posterior, table) for table in chunk.shared]
    centred = [table - mean[:, None] for table, mean in zip(chunk.shared, means, strict=True)]
    weighted = [posterior * table for table in centred]
    corner = torch.stack([_inner(left, right) for left in weighted for right in centred])
    corner = corner.view(len(means), -1).double()
    gradient = torch.stack(means).sum(1, dtype=torch.float64)

    if family.top_k:
        spread = chunk.rows.spread(weights).to(posterior.dtype)
        table, ones = posterior.div_(spread).double(), weights.new_ones(len(posterior))
        counts = chunk.rows.column_sums(table, ones) * weights
        squares = chunk.rows.column_sums(table.square_(), ones) * weights**2
        return Derivatives(
            value, torch.cat([gradient, counts]), [corner, (counts - squares).relu()]
        )
    if chunk.features is not None:
        counts, *crosses = ((chunk.features @ t).flatten() for t in (posterior, *weighted))
        block = _mixing_block(chunk, posterior, only_biases)
    else:
        counts, crosses, block = _class_parts(family, chunk, posterior, weighted)
    cross = torch.stack(crosses)
    whole = torch.cat([cross.mT[: len(block)], block], 1).double()
    whole = (
        whole[: len(weights)] if only_biases else torch.cat([torch.cat([corner, cross], 1), whole])
    )
    return Derivatives(value, torch.cat([gradient, counts]), [whole])


def _inner(left: Tensor, right: Tensor) -> Tensor:
    """Σ left · right for tables of one layout, in one pass."""
    if left.mT.is_contiguous():
        left, right = left.mT, right.mT
    return left.flatten() @ right.flatten()


def _class_parts(
    family: Family, chunk: Chunk, posterior: Tensor, weighted: list[Tensor]
) -> tuple[Tensor, list[Tensor], Tensor]:
    """For biases and class scales: the gradient, and the Hessian with the shared and alone."""
    scores, classes = chunk.shared[0], family.num_classes
    if family.kind != "vector":
        counts = posterior.sum(0)
        return counts, [t.sum(0) for t in weighted], counts.diag() - posterior.mT @ posterior
    expected = torch.cat([posterior, posterior * scores], 1)
    counts, block = expected.sum(0), (expected.mT @ expected).neg_()
    within = torch.cat([counts, counts[classes:], (expected[:, classes:] * scores).sum(0)])
    block.view(2, classes, 2, classes).diagonal(dim1=1, dim2=3).add_(within.view(2, 2, classes))
    return counts, [torch.cat([t.sum(0), (t * scores).sum(0)]) for t in weighted], block


def _mixing_block(chunk: Chunk, posterior: Tensor, only_biases: bool) -> Tensor:
    """Σ_i (u uᵀ) ⊗ (diag h − h hᵀ), of features u and posteriors h. Both factors are symmetric, so
    a quarter of the products is enough."""
    features, classes = chunk.features, posterior.shape[1]
    assert features is not None
    left = features if only_biases else chunk.feature_pairs
    sums = (left @ pair_products(posterior.mT).mT).double()
    sums = sums[None] if only_biases else sums[_pair_index(len(features), sums.device)]
    block = sums[..., _pair_index(classes, sums.device)].neg_()  # [d, e, k, l]
    diagonal = block.diagonal(dim1=2, dim2=3).zero_()
    diagonal.sub_(block.sum(3))
    return block.transpose(1, 2).reshape(-1, len(features) * classes)


def _pair_index(size: int, device: torch.device) -> Tensor:
    """[d, e]: where `pair_products` puts the product of rows d and e."""
    places = torch.arange(size, device=device)
    low, high = places.minimum(places[:, None]), places.maximum(places[:, None])
    return low * (2 * size - low - 1) // 2 + high
