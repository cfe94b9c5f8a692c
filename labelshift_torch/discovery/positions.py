"""Which rows of a batch count, told from its inputs, since a target batch has no labels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tracing.nested import Path, fetch, tensors
from .candidates import Candidate
from .evidence import meetings_of
from .observation import Observation

USE_MASK_FN = "Pass mask_fn=lambda batch: ..., which is True for the rows that count."
_MARKING = 0.9  # an input value marks unlabelled positions if this share of its positions are
_FEWEST_PIXELS = 8  # with one value, for it to be a no-data value and no coincidence


@dataclass(frozen=True)
class Selection:
    """The step keeps the rows that a part of the batch names: a count, a mask or indices."""

    path: Path

    def counted(
        self, batch: Any, rows: int, is_target: bool, device: torch.device
    ) -> Tensor | None:
        """[rows]. Where a graph's validation nodes have a mask, so have its target nodes."""
        *parent, key = self.path
        keys = [key]
        if is_target and isinstance(key, str) and "val" in key:
            stem = "valid" if "valid" in key else "val"
            keys = [key.replace(stem, name) for name in ("predict", "pred", "test")] + keys
        parts = (fetch(batch, (*parent, name)) for name in keys)
        if (part := next((part for part in parts if part is not None), None)) is None:
            return None
        part, places = torch.as_tensor(part, device=device), torch.arange(rows, device=device)
        if part.ndim == 0:
            return places < part
        if part.dtype == torch.bool or part.is_floating_point():
            return part.reshape(rows, -1)[:, 0].bool()
        return torch.isin(places, part)


def selection_in(seen: Observation, chosen: Candidate) -> Selection | None:
    """How the step narrows the logits before it scores them, as to a graph's seed nodes."""
    rows, device = len(chosen.scores), chosen.scores.device
    whole = any(len(m.labels.flatten()) >= chosen.labels.numel() for m in meetings_of(chosen, seen))
    for operation in seen.operations:
        if operation.name != "__getitem__" or operation.args[0].shape[:1] != (rows,):
            continue
        if chosen.output not in seen.origins(operation.args[0]).outputs:
            continue
        index = operation.args[1][0] if isinstance(operation.args[1], tuple) else operation.args[1]
        if isinstance(index, slice) and index.stop is not None:
            paths = [
                p for p, n in seen.nodes.items() if type(n) is int or getattr(n, "ndim", 1) == 0
            ]
            paths.sort(key=lambda path: path[-1:] != ("batch_size",))
        elif isinstance(index, Tensor) and index.ndim == 1:
            origins = seen.origins(index)
            paths = [path for path in origins.parts if path != chosen.label_path]
            if origins.outputs or (origins.parts and (origins.changed or not paths)):
                continue  # by labels or predictions, or a subgroup
        else:
            continue
        kept = torch.zeros(rows, dtype=torch.bool, device=device)
        kept[index] = True
        if whole and not kept.all():
            continue
        for selection in map(Selection, paths):
            counted = selection.counted(seen.nodes[()], rows, False, device)
            if counted is not None and counted.equal(kept):
                return selection
        if not kept.all():
            raise ValueError(
                "The step scores only some rows of its logits, and the batch does not say which. "
                + USE_MASK_FN
            )
    return None


@dataclass(frozen=True)
class Padding:
    """Positions where the input at `path` has one of `values` in every channel do not count."""

    path: Path
    channel_dim: int | None
    values: tuple[float, ...]

    def counted(self, batch: Any) -> Tensor | None:
        if not isinstance(part := fetch(batch, self.path), Tensor):
            return None
        codes = _codes(part, self.channel_dim)
        return ~torch.isin(codes, codes.new_tensor(self.values))


def _codes(part: Tensor, channel_dim: int | None) -> Tensor:
    """One number a position [n]: the value that its channels share, −inf for NaN, or else inf."""
    part = part.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    if channel_dim is not None:
        low, high = part.aminmax(dim=channel_dim)
        part = low.where(low == high, torch.inf)
    return part.reshape(-1)


def paddings_in(
    batches: Iterable[tuple[Any, Tensor]], label_path: Path | None, ignored: tuple[int, ...]
) -> tuple[Padding, ...]:
    """The inputs that mark unlabelled positions in these validation batches and their labels:
    an attention mask, the ids of padding and of subwords, or a no-data value."""
    found: dict[Path, Padding] = {}
    tallies: defaultdict[tuple[Path, int | None, bool], list[tuple[Tensor, Tensor]]] = defaultdict(
        list
    )
    unlabelled_total = 0
    for batch, labels in batches:
        unlabelled = torch.isin(
            labels.long(), labels.new_tensor(ignored, dtype=torch.long)
        ).reshape(-1)
        unlabelled_total += int(unlabelled.sum())
        shape = [size for size in labels.shape if size != 1]
        for path, part in tensors(batch).items():
            for dim in (None, -1, 1)[: 1 if part.ndim < 3 else 3]:
                positions = part.shape if dim is None else part.movedim(dim, -1).shape[:-1]
                if path == label_path or [size for size in positions if size != 1] != shape:
                    continue
                if path[-1:] == ("attention_mask",):
                    found[path] = Padding(path, None, (0,))
                elif unlabelled.any() or not part.is_floating_point():
                    codes = _codes(part, dim)
                    tallies[path, dim, part.is_floating_point()].append((codes, unlabelled))
    for (path, dim, is_real), pairs in tallies.items():
        codes, unlabelled = map(torch.cat, zip(*pairs, strict=True))
        values, marked = codes[unlabelled & (codes < torch.inf)].unique(return_counts=True)
        if is_real and len(marked):  # only the commonest
            top = marked.argmax()[None][marked.max()[None] >= _FEWEST_PIXELS]
            values, marked = values[top], marked[top]
        totals = codes[torch.isin(codes, values)].unique(return_counts=True)[1]
        marking = marked >= _MARKING * totals
        if marked[marking].sum() > unlabelled_total / 4 or (is_real and marking.any()):
            found.setdefault(path, Padding(path, dim, tuple(values[marking].tolist())))
    return tuple(found.values())
