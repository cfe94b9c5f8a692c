"""Reading the user's loaders without disturbing them, and splitting them between ranks."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..core.randomness import drawn
from .internals import loader_over, undistributed
from .isolation import generators_kept


def is_indexed(loader: Any) -> bool:
    """Whether `loader` is a plain DataLoader whose rows can be chosen by index."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def row_sampler(loader: DataLoader) -> Any:
    """The sampler of single rows; None under a batch sampler that has none."""
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", None)


def kept_generators(loader: Any) -> Any:
    owners = [loader, getattr(loader, "batch_sampler", None)]
    if isinstance(loader, DataLoader):
        owners += [undistributed(row_sampler(loader)), loader.collate_fn]
    dataset = loader
    while (dataset := getattr(dataset, "dataset", None)) is not None:
        owners.append(dataset)
    return generators_kept(*owners)


def batches_of(loader: Any) -> Iterator[Any]:
    """One pass that leaves the loader's random state and any pass in progress as they are."""
    with kept_generators(loader):
        if isinstance(loader, DataLoader):
            loader = loader_over(loader, None)
        elif not isinstance(loader, Iterator):
            loader = copy.copy(loader)
        yield from loader


def epoch_indices(loader: DataLoader) -> list[Any]:
    """The indices that one epoch reads on all ranks together, without any padding."""
    sampler = undistributed(row_sampler(loader))
    dataset_rows = len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) is DistributedSampler:
        return list(range(dataset_rows))
    with kept_generators(loader):
        if type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == dataset_rows:
            return list(range(dataset_rows))
        if sampler is not None and not _is_custom(loader.batch_sampler):
            return _plain(copy.copy(sampler))
        assert loader.batch_sampler is not None
        return [index for batch in copy.copy(loader.batch_sampler) for index in _plain(batch)]


def _plain(indices: Iterable[Any]) -> list[Any]:
    return [index.tolist() if isinstance(index, Tensor) else index for index in indices]


def _is_custom(batch_sampler: Any) -> bool:
    return batch_sampler is not None and not type(batch_sampler).__module__.startswith("torch.")


def batched(loader: DataLoader, indices: list[Any]) -> list[Any]:
    """`indices` in groups of the loader's batch size."""
    if loader.batch_sampler is None:
        return indices
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if size is None:
        with kept_generators(loader):
            size = len(next(iter(copy.copy(loader.batch_sampler)), [0]))
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def random_part(items: list[Any], count: int, seed: int) -> list[Any]:
    """`count` of `items` at random, in their order; the first ones of sorted data would mislead."""
    if len(items) <= count:
        return items
    chosen = drawn(torch.randperm, len(items), seed=seed, device="cpu")[:count]
    return [items[index] for index in chosen.sort().values.tolist()]


def unpadded_rows(loader: Any) -> int | None:
    """How many of this rank's rows are real, where a distributed sampler pads the ranks."""
    sampler = row_sampler(loader) if isinstance(loader, DataLoader) else None
    if not isinstance(sampler, DistributedSampler):
        return None
    if not type(sampler).__module__.startswith(("torch.", "lightning", "pytorch_lightning")):
        return None
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    return len(range(sampler.rank, rows, sampler.num_replicas))
