"""Finding and replacing the parts of nested batches and outputs."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]

LABEL_NAMES = ("labels", "label", "y", "target", "targets", "class", "classes", "cls", "class_id")
_DEEPEST = 4


def children(node: Any) -> dict[Any, Any]:
    """The parts of a dict, sequence, graph or plain object by key; none of a tensor or a scalar."""
    if type(node) is dict:
        return node.copy()
    if node is None or isinstance(node, (Tensor, int, float, str)):
        return {}
    if isinstance(node, (list, tuple)):
        is_column = len(node) > 16 and isinstance(node[0], (int, float, str))
        return {} if is_column else dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if hasattr(node, "node_items"):  # a heterogeneous graph, whose own keys are attribute names
        return dict([*node.node_items(), *node.edge_items()])
    if callable(getattr(node, "keys", None)) and hasattr(node, "__getitem__"):
        return {key: node[key] for key in sorted(node.keys(), key=str)}
    attributes = getattr(node, "__dict__", {})
    if is_dataclass(node):
        attributes = {name: getattr(node, name) for name in node.__dataclass_fields__}
    return {name: part for name, part in attributes.items() if not name.startswith("_")}


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, node
    if len(path) < _DEEPEST:
        for key, part in children(node).items():
            yield from walk(part, (*path, key))


def tensors(node: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(node, Tensor):
        return {path: node}
    found = {}
    for key, part in children(node).items() if len(path) < _DEEPEST else ():
        if isinstance(part, Tensor):
            found[(*path, key)] = part
        elif part is not None:
            found.update(tensors(part, (*path, key)))
    return found


def fetch(node: Any, path: Path) -> Any:
    """The part at `path`, or None where there is none."""
    for key in path:
        if type(node) in (list, tuple) and isinstance(key, int):  # on every step, so kept short
            node = node[key] if key < len(node) else None
        else:
            node = children(node).get(key)
    return node


def rebuilt(node: Any, parts: dict[Any, Any]) -> Any:
    """A container of `node`'s type that holds `parts`, and None in its other places."""
    if isinstance(node, (list, tuple)):
        items: list[Any] = [parts.get(index) for index in range(len(node))]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    clone = copy.copy(node)
    for key, part in {**dict.fromkeys(children(node)), **parts}.items():
        if hasattr(clone, "node_items"):  # its stores cannot be replaced, but are copies already
            clone[key].update(part or {})
        elif hasattr(clone, "__setitem__"):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)
    return clone


def with_part(node: Any, path: Path, part: Any) -> Any:
    """A copy of `node` that has `part` at `path`."""
    if not path:
        return part
    parts = children(node)
    return rebuilt(node, {**parts, path[0]: with_part(parts.get(path[0]), path[1:], part)})


def copied(node: Any, clone: bool, depth: int = _DEEPEST) -> Any:
    """A copy of the containers, safe from a step that pops; with `clone`, of the tensors too."""
    if isinstance(node, Tensor):
        return node.clone() if clone else node
    parts = children(node) if depth else {}
    copies = {key: copied(part, clone, depth - 1) for key, part in parts.items()}
    if isinstance(node, Mapping) or any(copies[key] is not parts[key] for key in parts):
        return rebuilt(node, copies)
    return node


def spelled(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def is_label_name(key: object) -> bool:
    return isinstance(key, str) and key.lower() in LABEL_NAMES


def label_candidates(batch: Any) -> list[Path]:
    """Where the labels may be, likeliest first: a telling name, the second item, then the rest."""

    def rank(path: Path) -> int:
        return 0 if is_label_name(path[-1]) else 1 if path == (1,) else 2

    return sorted((path for path in tensors(batch) if path), key=rank)
