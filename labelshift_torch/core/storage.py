"""Versioned state, and files that are written whole or not at all."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch

State: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A path to write to, with the same suffix, that replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def moved(state: Any, device: torch.device | str | None) -> Any:
    """A copy of nested builtins with every tensor copied to `device`."""
    if isinstance(state, torch.Tensor):
        with torch.inference_mode(False):
            return state.detach().to(device, copy=True)
    if isinstance(state, dict):
        return {key: moved(value, device) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [moved(value, device) for value in state]
    return state


def stamp(kind: str, version: int, state: State) -> State:
    """`state` on the CPU, marked with its format."""
    return {"format": f"labelshift_torch.{kind}", "version": version, **moved(state, "cpu")}


def unstamp(kind: str, version: int, state: State) -> State:
    """`state` without its marks, if this release can read it."""
    found = state.get("format") if isinstance(state, dict) else None
    if found != f"labelshift_torch.{kind}":
        raise ValueError(f"expected a saved {kind}; got {found or 'something else'}")
    if state["version"] != version:
        raise ValueError(
            f"this {kind} has format version {state['version']}, and this release reads "
            f"version {version}. Upgrade labelshift_torch."
        )
    return {key: value for key, value in state.items() if key not in ("format", "version")}


def save_state(path: PathLike, state: State) -> None:
    with atomic_path(path) as temporary:
        torch.save(state, temporary)


def load_state(path: PathLike) -> State:
    """Read tensors and builtins only; no code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or was not saved by labelshift_torch") from error
