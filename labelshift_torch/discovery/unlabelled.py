"""Shaping the target's batches like validation's, so that the same code takes both."""

from typing import Any

from torch import Tensor

from ..tracing.nested import (
    Path,
    children,
    fetch,
    is_label_name,
    rebuilt,
    spelled,
    tensors,
    walk,
    with_part,
)


def like_validation(batch: Any, example: Any, label_path: Path | None) -> Any:
    """`batch` in the structure of the validation batch `example`, with zeros for labels.

    So code that unpacks `x, y` takes unlabelled batches, and real target labels reach nothing.
    """
    if not label_path or not isinstance(labels := fetch(example, label_path), Tensor):
        return batch
    shaped = _aligned(batch, example, label_path)
    inputs = tensors(shaped)
    if not inputs:
        lists = [part for path, part in walk(shaped) if path and isinstance(part, (list, tuple))]
        return with_part(shaped, label_path, labels.new_zeros(len(lists[0]) if lists else 0))
    # Labels are as many as some input's rows, or as the graphs of a batch.
    beside = [p for p in inputs if p[:-1] == label_path[:-1]] or list(inputs)
    alike = [p for p in beside if getattr(fetch(example, p), "shape", ())[:1] == labels.shape[:1]]
    path = max(alike or beside, key=lambda path: inputs[path].ndim)
    shape = _label_shape(labels, fetch(example, path), inputs[path])
    if getattr(example, "num_graphs", None) == len(labels):
        shape = (getattr(batch, "num_graphs", 1), *labels.shape[1:])
    return with_part(shaped, label_path, labels.new_zeros(shape, device=inputs[path].device))


def _aligned(batch: Any, example: Any, label_path: Path) -> Any:
    """`batch`'s inputs in `example`'s structure, with None for the labels."""
    if not label_path:
        return None
    key, slots = label_path[0], children(example)
    given = children(batch) or ({} if batch is None else {0: batch})
    by_name = any(isinstance(name, str) and name in slots for name in given)
    if by_name or (all(name in given for name in slots) and not _is_reordered(given, slots, key)):
        parts = given
    else:
        free = [name for name in slots if name != key or len(label_path) > 1]
        values = [part for name, part in given.items() if not is_label_name(name)]
        if len(free) == 1 and children(slots[free[0]]) and not _alike(values[0], slots[free[0]]):
            values = [batch]  # the inputs are a container themselves, and came without a wrapper
        parts = {}
        none_fits_first = not any(_alike(v, slots[name]) for v in values for name in free[:1])
        for value in values:
            fitting = [name for name in free if _alike(value, slots[name])]
            fitting = fitting or free[: none_fits_first and not parts]
            if fitting:
                parts[fitting[0]] = value
                free.remove(fitting[0])
    parts = {**parts, key: _aligned(parts.get(key), slots[key], label_path[1:])}
    # An object such as a graph knows more of itself than its parts show.
    is_own = by_name and not isinstance(batch, dict)
    return rebuilt(batch if is_own else example, parts)


def _is_reordered(given: dict[Any, Any], slots: dict[Any, Any], label_key: Any) -> bool:
    """Whether the inputs are all there but in other places, as in (id, x) for (x, y)."""
    inputs = {key: s for key, s in slots.items() if key != label_key and isinstance(s, Tensor)}
    return not all(_alike(given[key], slot) for key, slot in inputs.items()) and all(
        any(_alike(part, slot) for part in given.values()) for slot in inputs.values()
    )


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.ndim == other.ndim
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(children(one))


def _label_shape(labels: Tensor, old_input: Any, new_input: Tensor) -> tuple[int, ...]:
    """Labels follow their input's length (tokens) or its height and width (pixels)."""
    if labels.ndim > 1 and isinstance(old_input, Tensor):
        if labels.ndim == 2 and old_input.shape[:2] == labels.shape:
            return tuple(new_input.shape[:2])
        for spatial in range(labels.ndim - 1, 1, -1):
            if old_input.shape[-spatial:] == labels.shape[-spatial:]:
                return (len(new_input), *labels.shape[1:-spatial], *new_input.shape[-spatial:])
    return (len(new_input), *labels.shape[1:]) if new_input.ndim and labels.ndim else labels.shape


def first_difference(batch: Any, example: Any) -> str | None:
    """Where a target batch's tensors are unlike those of the validation batch `example`."""
    for path, ours in tensors(batch).items():
        theirs = fetch(example, path)
        if isinstance(theirs, Tensor) and (
            ours.dtype != theirs.dtype or ours.shape[1:] != theirs.shape[1:]
        ):
            return (
                f"The target gives {ours.dtype} {list(ours.shape)} for {spelled(path)}, "
                f"where validation has {theirs.dtype} {list(theirs.shape)}"
            )
    return None
