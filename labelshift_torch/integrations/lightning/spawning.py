"""Carries the callback's state from a spawned or forked worker back to its parent."""

import multiprocessing
import os
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from ...core.storage import State, load_state, save_state


class WorkerState:
    """Lightning runs no hook in the parent, so the worker leaves a temporary file for it."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._folder = Path(tempfile.gettempdir(), f"labelshift-{uuid.uuid4().hex}")
        self._last_read: tuple[int, int] | None = None
        weakref.finalize(self, _remove, self._folder, self._owner)

    def __getstate__(self) -> dict[str, Any]:
        if os.getpid() != self._owner and not self.in_worker:  # unpickled by another program
            WorkerState.__init__(self)
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if os.getpid() == self._owner:  # a copy, which must not read the original's file
            WorkerState.__init__(self)

    @property
    def in_worker(self) -> bool:
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._owner

    def write(self, state: State) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        save_state(self._folder / "state.pt", state)

    def read(self) -> State | None:
        """What has been written since the last call."""
        try:
            status = (self._folder / "state.pt").stat()
        except FileNotFoundError:
            return None
        if self._last_read == (status.st_ino, status.st_mtime_ns):
            return None
        self._last_read = status.st_ino, status.st_mtime_ns
        return load_state(self._folder / "state.pt")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
