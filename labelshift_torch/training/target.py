"""The unlabelled target: where it comes from, and this rank's share of it."""

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ..core.inputs import as_tensor
from .batches import is_label_name, tensors
from .internals import loader_over
from .isolation import own_randomness
from .loaders import (
    batched,
    batches_of,
    epoch_indices,
    is_indexed,
    kept_generators,
    length,
    random_part,
)
from .settings import Settings

BATCH_ROWS = 64  # for a target that does not come in batches


class NoTargetError(ValueError):
    """Neither the callback nor the module names a target."""


class Target:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._first_input: float | None = None
        with own_randomness(settings.seed, torch.device("cpu")):
            source = _default_target(trainer) if settings.target is None else settings.target
            self._loaders = [_as_loader(part) for part in separate_loaders(source)]
            # Whether a stream differs between ranks cannot be seen before reading it.
            self.is_split = all(is_indexed(p) or isinstance(p, list) for p in self._loaders)
            self._shares = self._split() if self.is_split else self._loaders
        if trainer.state.fn == "fit" and settings.every and self._is_one_shot():
            raise ValueError(
                "target is an iterator, which can be read only once, but it is read in every "
                "validation run. Pass a DataLoader or a list of batches, or every=None."
            )

    def _is_one_shot(self) -> bool:
        return any(isinstance(loader, Iterator) for loader in self._loaders)

    def _split(self) -> list[Any]:
        """This rank's batches of each loader. A cap takes the same fraction of each, at random."""
        units = [epoch_indices(p) if is_indexed(p) else p for p in self._loaders]
        self._rows = rows = sum(
            len(part) if is_indexed(loader) else sum(map(batch_rows, part))
            for loader, part in zip(self._loaders, units, strict=True)
        )
        fraction = min(1, (self._settings.max_target_rows or rows) / max(rows, 1))
        ours = slice(self._trainer.global_rank, None, self._trainer.world_size)
        shares = []
        for loader, part in zip(self._loaders, units, strict=True):
            part = random_part(part, max(1, round(fraction * len(part))), self._settings.seed)
            indexed = is_indexed(loader)
            shares.append(
                loader_over(loader, batched(loader, part)[ours]) if indexed else part[ours]
            )
        return shares

    def batch_count(self) -> int | None:
        lengths = [length(share) for share in self._shares]
        return None if None in lengths else sum(size or 0 for size in lengths)

    def batches(self) -> Iterator[Any]:
        return islice(self._batches(), int(self._trainer.fast_dev_run) or None)

    def _batches(self) -> Iterator[Any]:
        cap, rows = None if self.is_split else self._settings.max_target_rows, 0
        for share in self._shares:
            with kept_generators(share):
                for batch in share if self.is_split else batches_of(share):
                    if self._first_input is None:
                        self._first_input = _first_input(batch)
                    yield batch
                    rows += 0 if cap is None else batch_rows(batch)
                    if cap is not None and rows >= cap:
                        return

    def signature(self) -> list[float]:
        """Two numbers that tell this target from another, so that a saved estimate is not taken
        for the wrong one. They hold on rank 0, and are missing for a stream.
        """
        if not self.is_split or not self._trainer.is_global_zero:
            return []
        if self._first_input is None:
            with own_randomness(self._settings.seed, torch.device("cpu")):
                list(islice(self._batches(), 1))
        return [self._rows, self._first_input or 0.0]


def batch_rows(batch: Any) -> int:
    return next((len(part) for part in tensors(batch).values() if part.ndim), 1)


def _first_input(batch: Any) -> float:
    inputs = (part for path, part in tensors(batch).items() if not any(map(is_label_name, path)))
    row = torch.atleast_1d(max(inputs, key=Tensor.dim, default=torch.zeros(())))[:1]
    return float(row.cpu().double().nan_to_num().abs().sum())


def separate_loaders(source: Any) -> list[Any]:
    """The loaders in a collection of them; a list of batches is one loader."""
    if hasattr(source, "flattened"):  # a CombinedLoader
        return list(source.flattened)
    parts = list(source.values()) if isinstance(source, Mapping) else source
    if isinstance(parts, list | tuple) and parts and all(isinstance(p, DataLoader) for p in parts):
        return list(parts)
    return [source]


class _Rows(Dataset):
    """A tensor's rows, fetched a batch at a time."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensor:
        return self._rows[index]

    def __getitems__(self, indices: list[int]) -> Tensor:
        return self._rows[indices]


def _are_columns(source: Any) -> bool:
    """Whether this is like (X, y): arrays of one length that cannot be batches of one input."""
    return (
        isinstance(source, tuple | list)
        and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in source)
        and len({len(part) for part in source}) == 1
        and len({(part.ndim, "float" in str(part.dtype)) for part in source}) > 1
    )


def _as_loader(source: Any) -> Any:
    if isinstance(source, Tensor | np.ndarray):
        return DataLoader(
            _Rows(as_tensor(source, "target")), BATCH_ROWS, collate_fn=torch.as_tensor
        )
    if _are_columns(source):
        source = TensorDataset(*(as_tensor(column, "target") for column in source))
    if isinstance(source, Dataset) or not hasattr(source, "__iter__"):
        return DataLoader(source, BATCH_ROWS)
    return list(source) if isinstance(source, tuple) else source


def _default_target(trainer: Any) -> Any:
    for stage in ("predict", "test"):
        if (loader := declared_loader(trainer, stage)) is not None:
            return loader
    raise NoTargetError(
        "LabelShiftCallback has no target rows. Pass target=your_unlabelled_loader, or define "
        "predict_dataloader or test_dataloader on the module or datamodule."
    )


def declared_loader(trainer: Any, stage: str) -> Any:
    """What the datamodule or else the module declares for `stage`, or None."""
    hook = f"{'val' if stage == 'validate' else stage}_dataloader"
    for owner in (trainer.datamodule, trainer.lightning_module):
        method = getattr(owner, hook, None)
        if method is None or getattr(method, "__qualname__", "") == f"DataHooks.{hook}":
            continue
        try:
            return _usable(method())
        except Exception:  # its data may be built only in setup(stage)
            stand_in = _shallow_copy(owner)
            stand_in.setup(stage)
            return _usable(getattr(stand_in, hook)())
    return None


def _usable(source: Any) -> Any:
    for loader in separate_loaders(source):
        if is_indexed(loader):
            len(loader)  # raises if its data set is still None
    return source


def _shallow_copy(owner: Any) -> Any:
    """So that `setup` cannot replace the layers or splits that are being trained on."""
    clone = object.__new__(type(owner))
    for name, value in vars(owner).items():
        vars(clone)[name] = copy.copy(value) if type(value) in (dict, list, set) else value
    return clone
