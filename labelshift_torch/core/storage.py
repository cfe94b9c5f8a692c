"""Versioned state, and files that are written whole or not at all."""

import hashlib
import io
import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch

State: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]

CHECKSUM_MARK = b"labelshift_torch sha256 "
CHECKSUM_BYTES = len(CHECKSUM_MARK) + 64


@dataclass(frozen=True)
class Format:
    """A kind of stored state. `migrations[v]` turns a state of version v into version v + 1."""

    kind: str
    version: int
    migrations: Mapping[int, Callable[[State], State]] = field(default_factory=dict)

    def write(self, state: State) -> State:
        """A copy of `state` on the CPU, marked with its kind and version."""
        marks = {"format": f"labelshift_torch.{self.kind}", "version": self.version}
        return marks | moved(state, "cpu")

    def read(self, state: State) -> State:
        """What `write` was given, brought up to this version. `state` stays as it is."""
        version = self._version_of(state, "this state")
        state = {key: value for key, value in state.items() if key not in ("format", "version")}
        for older in range(version, self.version):
            state = self.migrations[older](state)
        return state

    def load(self, path: PathLike) -> State:
        """A file's state, for `read`. Errors name the file."""
        state = load_state(path)
        self._version_of(state, str(path))
        return state

    def _version_of(self, state: State, origin: str) -> int:
        found = state.get("format") if isinstance(state, dict) else None
        if found != f"labelshift_torch.{self.kind}":
            raise ValueError(
                f"expected a saved {self.kind}; {origin} holds {found or 'something else'}"
            )
        if state.get("version") not in (self.version, *self.migrations):
            raise ValueError(
                f"{origin} has {self.kind} format version {state.get('version')}, and this release "
                f"reads up to version {self.version}. Upgrade labelshift_torch."
            )
        return int(state["version"])


class Record:
    """The keys under which an object's attributes are stored.

    A key never changes. When its attribute is renamed, it becomes `key="new_attribute"`.
    """

    def __init__(self, *keys: str, **renamed: str) -> None:
        self._attributes = {key: key for key in keys} | renamed

    def write(self, source: object) -> State:
        return {key: getattr(source, name) for key, name in self._attributes.items()}

    def read(self, state: State) -> State:
        """The stored values by attribute name."""
        return {name: state[key] for key, name in self._attributes.items()}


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


def check_writable(path: PathLike) -> None:
    """Raise an OSError that names `path` if `atomic_path` could not write it. Creates nothing."""
    real = Path(os.path.realpath(path))
    if real.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file's name")
    if real.exists() and not os.access(real, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if not _is_stream(Path(path)):
        folder = next(parent for parent in real.parents if parent.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise type(error)(f"cannot write {path}: {folder}: {error.strerror}") from error


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which takes bytes but must not be replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A path to write to, with the same suffixes, that replaces `path` if the block succeeds.

    An existing file keeps its mode, and a symbolic link keeps pointing at it.
    """
    check_writable(path)
    if _is_stream(Path(path)):
        yield Path(path)
        return
    real = Path(os.path.realpath(path))
    real.parent.mkdir(parents=True, exist_ok=True)
    temporary = real.with_name(f".{uuid.uuid4().hex[:12]}{''.join(Path(path).suffixes[-2:])}")
    try:
        temporary.touch(0o600 if real.exists() else 0o666)
        yield temporary
        if real.exists():
            shutil.copymode(real, temporary)
        temporary.replace(real)
    finally:
        temporary.unlink(missing_ok=True)


def _checksum(content: memoryview) -> bytes:
    return CHECKSUM_MARK + hashlib.sha256(content).hexdigest().encode()


def save_state(path: PathLike, state: State) -> None:
    """Write a file that `torch.load` reads too: the checksum is its zip archive's comment."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    content = buffer.getbuffer()
    content[-2:] = CHECKSUM_BYTES.to_bytes(2, "little")  # an archive ends with its comment's length
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines([content, _checksum(content)])


def load_state(path: PathLike) -> State:
    """Read tensors and builtins only; no code in the file can run."""
    content = Path(path).read_bytes()
    try:
        return torch.load(_verified(content), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # zipfile and the unpickler have no one error for bad bytes
        raise ValueError(f"{path} is damaged, or was not saved by labelshift_torch") from error


def _verified(content: bytes) -> io.BytesIO:
    if content[-CHECKSUM_BYTES:].startswith(CHECKSUM_MARK):
        if content[-CHECKSUM_BYTES:] != _checksum(memoryview(content)[:-CHECKSUM_BYTES]):
            raise ValueError("the checksum does not match")
        return io.BytesIO(content)
    # Version 1 has only the archive's CRCs, which torch ignores and which leave out the headers.
    # So zipfile checks each member, and torch gets a fresh archive.
    fresh = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(fresh, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    fresh.seek(0)
    return fresh
