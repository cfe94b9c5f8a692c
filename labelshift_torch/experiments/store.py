"""Finished models and trials on disk, each under a hash of everything that went into it."""

import hashlib
import inspect
import json
import pkgutil
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..core.storage import Format, State, save_state
from .datasets import Data
from .settings import Study

ENTRY_FORMAT = Format("study entry", 1)


def versions() -> dict[str, str]:
    found = {name: metadata.version(name) for name in ("torch", "lightning", "numpy")}
    return {"labelshift-torch": __version__, "python": platform.python_version(), **found}


class Store:
    """Entries are named by their recipe, so a changed setting, data set or module finds none."""

    def __init__(self, folder: Path, study: Study, data: Data) -> None:
        self.folder = folder
        self.common = {
            "versions": versions(),
            "data": [data.fingerprint(), study.data.source_rows, study.data.validation_share],
            "model": [study.module, _source_text(study)] if study.module else study.network,
            "train": asdict(study.train),
            "trainer": study.trainer,
        }

    def path(self, kind: str, *recipe: Any) -> Path:
        text = json.dumps([self.common, kind, recipe], sort_keys=True, default=asdict)
        return self.folder / f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:24]}.pt"


def save_entry(path: Path, entry: State) -> None:
    save_state(path, ENTRY_FORMAT.write(entry))


def load_entry(path: Path) -> State:
    return ENTRY_FORMAT.read(ENTRY_FORMAT.load(path))


def _source_text(study: Study) -> str:
    """The text of the file that defines the user's module."""
    assert study.module is not None
    return inspect.getsource(inspect.getmodule(pkgutil.resolve_name(study.module["class_path"])))  # type: ignore[arg-type]
