"""The class counts of a training epoch, read from the loader before any step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from ..core.counts import class_counts
from ..tracing.internals import loader_over, undistributed
from .loaders import (
    batched,
    batches_of,
    index_batches,
    is_indexed,
    is_rereadable,
    length,
    present,
    random_part,
    row_indices,
    row_sampler,
    separate_loaders,
)

# At most, where a data set does not list its labels: a class of 1% is then known to within 7%.
ROWS_READ, ROWS_READ_A_CLASS = 20_000, 100
ROWS_CHECKED = 128  # against the labels that a data set lists


class LabelCounts(NamedTuple):
    counts: Tensor  # [K]
    examples: float  # that they are from
    is_exact: bool  # or from a sample


def read_label_counts(
    loader: Any, labels_of: Callable[[Any], Tensor], classes: int, limit: int | None, quick: bool
) -> LabelCounts | None:
    """Of one epoch of at most `limit` batches; None where the loader cannot safely tell.

    Rows are loaded as the loader would load them, so in its workers if it has any.
    """
    try:
        if is_indexed(loader):
            most = 256 if quick else max(ROWS_READ, ROWS_READ_A_CLASS * classes)
            return _of_indexed(loader, labels_of, classes, limit, most)
        if is_rereadable(loader) and separate_loaders(loader)[0] is loader:
            labels = map(labels_of, present(islice(batches_of(loader), limit)))
            return _summed(((part, None) for part in labels), classes, True)
    except Exception:  # batches unlike validation's; the labels at the loss will tell instead
        pass
    return None


def _of_indexed(
    loader: DataLoader,
    labels_of: Callable[[Any], Tensor],
    classes: int,
    limit: int | None,
    most: int,
) -> LabelCounts | None:
    def labels_in(groups: Sequence[Any]) -> Iterator[Tensor]:
        return map(labels_of, batches_of(loader_over(loader, groups)))

    groups = _epoch(loader, limit)
    if loader.batch_sampler is None:  # its items are batches
        read = random_part(groups, max(most // 64, 1), seed=0)
        return _summed(
            ((part, None) for part in labels_in(read)), classes, len(read) == len(groups)
        )
    draws = _expected_draws(loader, groups)
    indices, is_whole = draws.nonzero()[:, 0], length(loader) is not None
    if listings := list(_listings(loader.dataset)):
        rows = indices[list(random_part(range(len(indices)), ROWS_CHECKED, seed=0))].tolist()
        real = torch.cat([part.cpu().flatten() for part in labels_in(batched(loader, rows))])
        for listed in listings:
            if torch.equal(listed[rows].cpu().flatten().double(), real.double()):
                return _summed([(listed, draws)], classes, is_whole)
    if is_whole and len(indices) <= most and row_sampler(loader) is not None:
        groups = batched(loader, indices.tolist())
        return _summed(
            zip(labels_in(groups), (draws[g] for g in groups), strict=True), classes, True
        )
    if row_sampler(loader) is not None:
        read = batched(loader, random_part(row_indices(groups), most, seed=0))
    else:
        read = random_part(groups, max(most // len(groups[0]), 1), seed=0)
    return _summed(((part, None) for part in labels_in(read)), classes, is_whole and read is groups)


def _epoch(loader: DataLoader, limit: int | None) -> Sequence[Any]:
    """The index batches that training draws from: of a shuffled loader all, despite a limit."""
    sampler = row_sampler(loader)
    own = undistributed(sampler)
    is_cut = limit is not None and limit < (length(loader) or float("inf"))
    random_kinds = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    if is_cut and not (isinstance(own, random_kinds) or getattr(own, "shuffle", False)):
        return index_batches(loader, limit)
    if type(own) is DistributedSampler:
        return batched(loader, range(len(own.dataset)))  # type: ignore[arg-type]
    if own is not sampler:  # as one process would see it
        loader = DataLoader(
            loader.dataset, getattr(loader.batch_sampler, "batch_size", None), sampler=own
        )
    return index_batches(loader)


def _expected_draws(loader: DataLoader, groups: Sequence[Any]) -> Tensor:
    """How often an epoch reads each row of the data set, on average."""
    sampler, rows = undistributed(row_sampler(loader)), len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler and sampler.replacement:
        draws = sampler.weights.cpu() * sampler.num_samples / sampler.weights.sum().cpu()
        return torch.cat([draws, draws.new_zeros(rows - len(draws))])
    return class_counts(torch.from_numpy(np.fromiter(row_indices(groups), np.int64)), rows)


def _summed(
    parts: Iterable[tuple[Tensor, Tensor | None]], classes: int, is_exact: bool
) -> LabelCounts | None:
    """From pairs of labels and how often each example is drawn. Raises if they are no labels."""
    counts, examples = torch.zeros(classes, dtype=torch.float64), 0.0
    for labels, draws in parts:
        labels = labels.cpu().double()
        draws = (
            torch.ones(len(labels)).double()
            if draws is None or len(draws) != len(labels)
            else draws
        )
        examples += float(draws.sum())
        if (
            labels.ndim > 1
            and labels.shape[1] == classes
            and (labels.sum(1) - 1).abs().max() < 0.02
        ):
            counts += draws @ labels.reshape(len(labels), classes, -1).sum(2)
            continue
        indices = labels.reshape(len(labels), -1)
        too_large = ((indices >= classes) & (indices != 255)).float().mean() > 0.5 * (
            labels.ndim > 1
        )
        if too_large or (classes > 2 and not torch.equal(indices, indices.round())):
            raise ValueError("not class indices")
        counts += class_counts(indices.round(), classes, draws[:, None].expand_as(indices))
    return LabelCounts(counts, examples, is_exact) if counts.sum() > 0 else None


def _listings(dataset: Any) -> Iterator[Tensor]:
    """Whatever looks like the labels of all rows, as common data sets keep them."""
    if isinstance(dataset, Subset):
        yield from (
            listed[torch.as_tensor(dataset.indices)] for listed in _listings(dataset.dataset)
        )
    elif isinstance(dataset, ConcatDataset):
        yield from map(torch.cat, zip(*map(_listings, dataset.datasets), strict=False))
    elif isinstance(dataset, TensorDataset):
        yield from (part for part in dataset.tensors if part.shape[1:].numel() == 1)
    else:
        # Only stored values: a property might open the data set's file in this process.
        stored = {**vars(type(dataset)), **getattr(dataset, "__dict__", {})}
        columns = (
            set(dataset.column_names)
            if "_data" in stored and hasattr(dataset, "column_names")
            else ()
        )
        for name in ("targets", "labels", "label", "y"):
            try:
                listed = torch.as_tensor(list(dataset[name]) if name in columns else stored[name])
            except (KeyError, TypeError, ValueError, RuntimeError):
                continue
            if listed.shape[:1] == (len(dataset),):
                yield listed
