"""What every kind of file offers: class names, and its rows in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

CHUNK_CELLS = 2**18


@dataclass(frozen=True)
class Chunk:
    scores: np.ndarray  # [n, columns]
    rows: np.ndarray  # [n]: where each row stands in the file, for messages
    labels: np.ndarray | None  # [n] class indices
    carried: dict[str, Any]  # ids and the like, as NumPy or Arrow arrays


class SavedOutputs(ABC):
    """A file of scores. `names` holds each score column's class, where the file says."""

    path: Path
    width: int
    names: list[str] | None

    @abstractmethod
    def chunks(self, classes: Sequence[str] | None = None) -> Iterator[Chunk]:
        """One pass over the rows. Labels are read only if `classes` says what they may be."""

    def fault(self, cause: str, row: int | None = None) -> ValueError:
        return ValueError(f"{self.path}{'' if row is None else f', row {row}'}: {cause}")

    def class_indices(
        self, distinct: Sequence[Any], codes: np.ndarray, rows: np.ndarray, classes: Sequence[str]
    ) -> np.ndarray:
        """Class indices for the labels `distinct[codes]`, which are names or indices."""
        known = {folded(name): index for index, name in enumerate(classes)}
        if len(known) < len(classes):  # two names differ only in case
            known = {}
        known |= {name: index for index, name in enumerate(classes)}
        # Where classes are named by numbers, a number is a name; it cannot also be an index.
        numbered = self.width > 1 and any(_whole(name) is not None for name in classes)
        if self.width == 1:
            known = {"false": 0, "true": 1} | known

        def index(label: Any) -> int:
            text = clean(label)
            number = _whole(text)
            for key in (text, folded(text), str(number) if number is not None else text):
                if key in known:
                    return known[key]
            return (
                number if number is not None and not numbered and 0 <= number < len(classes) else -1
            )

        indices = np.array([index(label) for label in distinct], np.int64)[codes]
        if (indices < 0).any():
            first = (indices < 0).argmax()
            text = clean(distinct[codes[first]])
            allowed = f"one of {listed(classes)}" + (
                "" if numbered else f", or an index from 0 to {len(classes) - 1}"
            )
            raise self.fault(
                f"the label is {repr(text) if text else 'empty'}, but must be {allowed}",
                rows[first],
            )
        return indices


def clean(value: Any) -> str:
    """A name or label as text, the same however its accents and spaces were typed."""
    return "" if value is None else " ".join(normalize("NFC", str(value)).split())


def folded(name: str) -> str:
    return clean(name).casefold()


def listed(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(map(repr, names[:most])) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )


def _whole(text: str) -> int | None:
    """The whole number in "3", "3.0" or "3,00"."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None
