"""Exchanges between the processes of one run."""

import multiprocessing
import os
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ..core.storage import State, load_state, save_state

T = TypeVar("T")


def gathered(trainer: Any, value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call this at the same point."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    with torch.inference_mode(False):
        distributed.all_gather_object(values, value)
    return values


def summed(trainer: Any, values: Tensor) -> Tensor:
    return torch.stack(gathered(trainer, values)).sum(0)


class Mailbox:
    """Carries the callback's state from a spawned or forked worker back to its parent.

    Lightning runs no hook in the parent, so the worker leaves a file that the parent picks up.
    """

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.gettempdir(), f"labelshift-{uuid.uuid4().hex}")
        self._read: tuple[int, int] | None = None
        weakref.finalize(self, _remove, self._folder, self._owner)

    def __getstate__(self) -> dict[str, Any]:
        if os.getpid() != self._owner and not self.in_worker:  # unpickled by another program
            Mailbox.__init__(self)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if os.getpid() == self._owner:  # a copy, which must not read the original's post
            Mailbox.__init__(self)

    @property
    def in_worker(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._owner

    def post(self, state: State) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        save_state(self._folder / "state.pt", state)

    def collect(self) -> State | None:
        """What has been posted since the last call."""
        try:
            status = (self._folder / "state.pt").stat()
        except FileNotFoundError:
            return None
        if self._read == (status.st_ino, status.st_mtime_ns):
            return None
        self._read = status.st_ino, status.st_mtime_ns
        return load_state(self._folder / "state.pt")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
