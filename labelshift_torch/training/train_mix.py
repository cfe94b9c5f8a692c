"""The class mix that the training loss sees, which β is relative to.

It is read from the training loader before the first step, so the first epoch is already right.
The labels that reach the loss are counted too, and win where they contradict the loader.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, WeightedRandomSampler

from ..core.numerics import result_dtype
from ..core.storage import State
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

LEAST_COUNT = 0.5  # for a class that was never seen, so that its weight stays finite
ROWS_READ, ROWS_READ_A_CLASS = 20_000, 100  # at most, where a data set does not list its labels
_WAITING_BATCHES, _WAITING_LABELS = 256, 1_000_000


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

    def __init__(self, loader: Any, labels_of: LabelsOf, classes: int, batches: float) -> None:
        self._labels_of, self._classes = labels_of, classes
        self.counts: Tensor | None = None
        self.rows, self.is_exact = 0.0, True
        try:
            if is_indexed(loader):
                with kept_generators(loader):
                    self._read_indexed(loader, quick=batches <= 2)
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
        yield from (
            part for part in dataset.tensors if part.ndim <= 2 or not part.is_floating_point()
        )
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


class LabelCounter:
    """Counts the labels that reach the loss, many batches at a time and without host syncs."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._counts = torch.zeros(classes + 1, dtype=result_dtype(device), device=device)
        self._waiting: list[Tensor] = []
        self._waiting_labels, self._ignored = 0, -100

    def add(self, seen: Tensor, ignored: int | None) -> None:
        """`seen` is class indices, or with `ignored` None a count for each class."""
        if ignored is None:
            self._counts[:-1] += seen.to(self._counts)
            return
        self._waiting.append(seen.clone())  # a loader may reuse its memory
        self._waiting_labels += seen.numel()
        self._ignored = ignored
        if len(self._waiting) >= _WAITING_BATCHES or self._waiting_labels >= _WAITING_LABELS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            labels = torch.cat([part.reshape(-1) for part in self._waiting]).long()
            other = len(self._counts) - 1
            valid = (labels >= 0) & (labels < other) & (labels != self._ignored)
            labels = labels.where(valid, other).to(self._counts.device)
            self._counts.scatter_add_(0, labels, torch.ones_like(labels, dtype=self._counts.dtype))
            self._waiting, self._waiting_labels = [], 0

    def counts(self) -> Tensor:
        self._flush()
        return self._counts[:-1].to("cpu", copy=True).double()

    def clear(self) -> None:
        self._flush()
        self._counts.zero_()


class TrainMix:
    def __init__(self, classes: int, device: torch.device, total: Callable[[Tensor], Tensor]):
        """`total` sums a CPU tensor over the ranks."""
        self._total = total
        self.counter = LabelCounter(classes, device)
        self._expected: Tensor | None = None
        self._rows, self._is_exact = 0.0, False
        self._last_epoch: Tensor | None = None

    def expect(self, census: Census, ignored: tuple[int, ...]) -> None:
        counts = self.counter.counts().zero_() if census.counts is None else census.counts
        counts[[label for label in ignored if 0 <= label < len(counts)]] = 0
        marks = torch.tensor([census.rows, census.counts is None, not census.is_exact, 1])
        summed = self._total(torch.cat([counts, marks.double()]))
        rows, failed, sampled, ranks = summed[-4:].tolist()
        self._expected = None if failed else summed[:-4] / ranks
        self._rows, self._is_exact, self._last_epoch = rows / ranks, not sampled, None

    @property
    def is_provisional(self) -> bool:
        return self._expected is None and self._last_epoch is None

    def end_epoch(self, complete: bool) -> None:
        if complete and (seen := self._total(self.counter.counts())).sum() > 0:
            self._last_epoch = seen
        self.counter.clear()

    def prior(self, complete: bool, guess: Tensor | None) -> Tensor | None:
        """The mix [K], or None where nothing contradicts `guess`, the validation mix.

        `complete` says that the epoch in progress has had its last batch.
        """
        seen = self._last_epoch
        if complete or self.is_provisional:
            so_far = self._total(self.counter.counts())
            seen = so_far if so_far.sum() > 0 else seen
        counts = self._expected
        if seen is None:
            pass
        elif counts is None:
            settled = complete or not self.is_provisional
            counts = seen if settled or guess is None or _differ(seen, guess, 1) else None
        elif _differ(seen, counts, float(counts.sum()) / self._rows) or (
            not self._is_exact and seen.sum() > counts.sum()
        ):
            counts = seen
        if counts is None:
            return None
        counts = counts.where(counts > 0, LEAST_COUNT)
        return counts / counts.sum()

    def state_dict(self) -> State:
        return {"so_far": self.counter.counts(), "last_epoch": self._last_epoch}

    def load_state_dict(self, state: State) -> None:
        self.counter.add(state["so_far"], None)
        self._last_epoch = state["last_epoch"]


def _differ(seen: Tensor, expected: Tensor, labels_a_row: float) -> bool:
    """A chi-squared test far beyond chance. The tokens or pixels of a row count as one draw."""
    draws = float(seen.sum()) / max(labels_a_row, 1)
    ours, theirs = seen / seen.sum(), expected.cpu() / expected.sum().cpu()
    statistic = draws * ((ours - theirs).square() / (theirs + 1 / draws)).sum()
    return float(statistic) > len(seen) + 6 * (2 * len(seen)) ** 0.5 + 10
