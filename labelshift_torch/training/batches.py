"""Finding things in nested batches and outputs, and shaping target batches like validation's."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]

LABEL_NAMES = ("labels", "label", "y", "target", "targets", "class", "classes", "cls", "class_id")
_DEEPEST = 4


def children(node: Any) -> dict[Any, Any]:
    """The parts of a dict, sequence or plain object by key; nothing for a tensor or a scalar."""
    if isinstance(node, Tensor):
        return {}
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        is_column = len(node) > 16 and isinstance(node[0], int | float | str)
        return {} if is_column else dict(enumerate(node))
    if callable(getattr(node, "keys", None)) and hasattr(node, "__getitem__"):
        return {key: node[key] for key in node.keys()}  # noqa: SIM118
    attributes = getattr(node, "__dict__", {})
    if is_dataclass(node):
        attributes = {name: getattr(node, name) for name in node.__dataclass_fields__}
    return {name: part for name, part in attributes.items() if not name.startswith("_")}


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, node
    if len(path) < _DEEPEST:
        for key, part in children(node).items():
            yield from walk(part, (*path, key))


def tensors(node: Any) -> dict[Path, Tensor]:
    return {path: part for path, part in walk(node) if isinstance(part, Tensor)}


def fetch(node: Any, path: Path) -> Any:
    """The part at `path`, or None where there is none."""
    for key in path:
        node = children(node).get(key)
    return node


def rebuilt(node: Any, parts: dict[Any, Any]) -> Any:
    """A container of `node`'s type that holds `parts`."""
    if isinstance(node, list | tuple):
        items: list[Any] = [parts.get(index) for index in range(len(node))]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    clone = copy.copy(node)
    for key, part in {**dict.fromkeys(children(node)), **parts}.items():
        if hasattr(clone, "__setitem__"):
            clone[key] = part
        else:
            setattr(clone, key, part)
    return clone


def with_part(node: Any, path: Path, part: Any) -> Any:
    """A copy of `node` that has `part` at `path`."""
    if not path:
        return part
    parts = children(node)
    return rebuilt(node, {**parts, path[0]: with_part(parts[path[0]], path[1:], part)})


def copied(node: Any, clone: bool, depth: int = _DEEPEST) -> Any:
    """A copy of the containers, safe from a step that pops; with `clone`, of the tensors too."""
    if isinstance(node, Tensor):
        return node.clone() if clone else node
    parts = children(node) if depth else {}
    copies = {key: copied(part, clone, depth - 1) for key, part in parts.items()}
    if isinstance(node, Mapping) or any(copies[key] is not parts[key] for key in parts):
        return rebuilt(node, copies)
    return node


def is_label_name(key: object) -> bool:
    return isinstance(key, str) and key.lower() in LABEL_NAMES


def label_candidates(batch: Any) -> list[Path]:
    """Where the labels may be, likeliest first: a telling name, the second item, then the rest."""

    def rank(path: Path) -> int:
        return 0 if is_label_name(path[-1]) else 1 if path == (1,) else 2

    return sorted((path for path in tensors(batch) if path), key=rank)


def like_validation(batch: Any, example: Any, label_path: Path | None) -> Any:
    """`batch` in the structure of the validation batch `example`, with zeros for labels.

    So code that unpacks `x, y` takes unlabelled batches, and real target labels reach nothing.
    """
    if not label_path or not isinstance(fetch(example, label_path), Tensor):
        return batch
    shaped = _aligned(batch, example, label_path)
    labels = fetch(example, label_path)
    inputs = tensors(shaped)
    if not inputs:
        lists = [part for path, part in walk(shaped) if path and isinstance(part, list | tuple)]
        return with_part(shaped, label_path, labels.new_zeros(len(lists[0]) if lists else 0))
    path = max(inputs, key=lambda path: inputs[path].ndim)
    shape = _label_shape(labels, fetch(example, path), inputs[path])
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
    return rebuilt(example, {**parts, key: _aligned(parts.get(key), slots[key], label_path[1:])})


def _is_reordered(given: dict[Any, Any], slots: dict[Any, Any], label_key: Any) -> bool:
    """Whether the inputs are all there but in other places, as in (id, x) for (x, y)."""
    inputs = {key: s for key, s in slots.items() if key != label_key and isinstance(s, Tensor)}
    return not all(_alike(given[key], slot) for key, slot in inputs.items()) and all(
        any(_alike(part, slot) for part in given.values()) for slot in inputs.values()
    )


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


def spelled(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.ndim == other.ndim
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and bool(children(one))


def _label_shape(labels: Tensor, old_input: Any, new_input: Tensor) -> tuple[int, ...]:
    """Labels follow their input's length (tokens) or its height and width (pixels)."""
    extra = labels.ndim - 1
    if extra and isinstance(old_input, Tensor):
        if old_input.shape[: labels.ndim] == labels.shape and extra == 1:
            return tuple(new_input.shape[: labels.ndim])
        if old_input.shape[-extra:] == labels.shape[1:]:
            return (len(new_input), *new_input.shape[-extra:])
    return (len(new_input), *labels.shape[1:])
