"""The class counts of a training epoch, read from the loader before any step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, WeightedRandomSampler

from .internals import loader_over, undistributed
from .loaders import (
    batched,
    batches_of,
    epoch_indices,
    is_indexed,
    kept_generators,
    length,
    random_part,
    row_sampler,
)

LabelsOf = Callable[[Any], Tensor]

ROWS_READ, ROWS_READ_A_CLASS = 20_000, 100  # at most, where a data set does not list its labels


def class_counts(labels: Tensor, classes: int, row_weights: Tensor | None = None) -> Tensor:
    """float64 [K] from class indices [n, ...] or one-hot rows. Raises if they are neither."""
    labels = labels.cpu()
    weights = torch.ones(len(labels)).double() if row_weights is None else row_weights
    if labels.ndim > 1 and labels.shape[1] == classes and (labels.sum(1) - 1).abs().max() < 0.02:
        return weights @ labels.double().reshape(len(labels), classes, -1).sum(2)
    indices = labels.reshape(len(labels), -1).double()
    if classes > 2 and not torch.equal(indices, indices.round()):
        raise ValueError("not class indices")
    indices = indices.round().long()
    if ((indices >= classes) & (indices != 255)).float().mean() > 0.5 * (labels.ndim > 1):
        raise ValueError("not class indices")
    valid = (indices >= 0) & (indices < classes)
    return torch.bincount(
        indices[valid], weights[:, None].expand_as(indices)[valid], classes
    ).double()


class Census:
    """Class counts of one epoch, from the loader alone; `counts` is None where it cannot tell."""

    def __init__(
        self, loader: Any, labels_of: LabelsOf, classes: int, batches: float, quick: bool
    ) -> None:
        self._labels_of, self._classes = labels_of, classes
        self.counts: Tensor | None = None
        self.rows, self.is_exact = 0.0, True
        try:
            if is_indexed(loader):
                with kept_generators(loader):
                    self._read_indexed(loader, quick)
            elif not isinstance(loader, DataLoader | Iterator) and length(loader) is not None:
                self._read(islice(batches_of(loader), int(batches)), None)
        except Exception:  # batches unlike validation's; the labels at the loss will tell instead
            self.counts = None

    def _read_indexed(self, loader: DataLoader, quick: bool) -> None:
        if loader.batch_sampler is None:
            indices, draws = epoch_indices(loader), None
        else:
            draws = _expected_draws(loader)
            indices = draws.nonzero()[:, 0].tolist()
            if (listed := self._verified_listing(loader, indices)) is not None:
                self.counts = class_counts(listed, self._classes, draws)
                self.rows = float(draws.sum())
                return
        limit = 256 if quick else max(ROWS_READ, ROWS_READ_A_CLASS * self._classes)
        self.is_exact = len(indices) <= limit
        if draws is not None and not self.is_exact and draws[indices].std() > 0:
            indices, draws = sorted(epoch_indices(loader)), None
        groups = batched(loader, random_part(indices, limit, seed=0))
        weights = None if draws is None else (draws[group] for group in groups)
        self._read(loader_over(loader, groups), weights)

    def _verified_listing(self, loader: DataLoader, indices: list[int]) -> Tensor | None:
        """The labels that the data set lists, if a sample of real batches agrees with them."""
        listings = list(_listings(loader.dataset))
        if listings:
            rows = random_part(indices, 128, seed=0)
            sample = loader_over(loader, batched(loader, rows), workers=False)
            real = torch.cat([self._labels_of(batch).cpu().flatten() for batch in sample])
            for listed in listings:
                if torch.equal(listed[rows].cpu().flatten().double(), real.double()):
                    return listed
        return None

    def _read(self, batches: Iterable[Any], weights: Iterator[Tensor] | None) -> None:
        counts = torch.zeros(self._classes, dtype=torch.float64)
        for batch in batches:
            labels = self._labels_of(batch)
            rows = None if weights is None else next(weights)
            rows = rows if rows is not None and len(rows) == len(labels) else None
            counts += class_counts(labels, self._classes, rows)
            self.rows += len(labels) if rows is None else float(rows.sum())
        self.counts = counts if counts.sum() > 0 else None


def _expected_draws(loader: DataLoader) -> Tensor:
    """How often an epoch reads each row of the data set, on average."""
    sampler = undistributed(row_sampler(loader))
    rows = len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler and sampler.replacement:
        draws = sampler.weights.cpu() * sampler.num_samples / sampler.weights.sum().cpu()
        return torch.cat([draws, draws.new_zeros(rows - len(draws))])
    return torch.bincount(torch.tensor(epoch_indices(loader)), minlength=rows).double()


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
        columns = set(getattr(dataset, "column_names", None) or ())  # Hugging Face
        for name in ("targets", "labels", "label", "y"):
            try:
                listed = torch.as_tensor(
                    list(dataset[name]) if name in columns else getattr(dataset, name)
                )
            except (AttributeError, TypeError, ValueError, RuntimeError):
                continue
            if listed.shape[:1] == (len(dataset),):
                yield listed
