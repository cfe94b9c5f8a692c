"""The one rule by which columns, labels and shares find their classes: by name, where names exist.

The order of the classes is that of `class_names`, or else that of the first data frame's columns.
Columns that are only numbered, such as LABEL_10 before LABEL_2, go in the order of their numbers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .audit import BadRowError

ClassNames: TypeAlias = Iterable[Any] | Mapping[Any, Any]

UNLABELLED, IGNORED = -1, -100  # a target row without a label; a row that is left out
_NO_CLASS = dict.fromkeys(("-1", "None", "nan", "<NA>", ""), UNLABELLED) | {"-100": IGNORED}


def _number(name: object) -> int | None:
    """The whole number that a name such as "3", 3.0 or "True" spells."""
    text = str(name).casefold()
    if re.fullmatch(r"[-+]?\d+(\.0*)?", text):
        return int(text.split(".")[0])
    return {"false": 0, "true": 1}.get(text)


def _common_start(names: Sequence[str]) -> str:
    pairs = zip(min(names), max(names), strict=False)
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _stems(names: Sequence[str]) -> list[str]:
    """Names without the words that all share: "prob_cat" gives "cat", and "class2" gives "2"."""
    prefix = _common_start(names).rstrip("0123456789")
    if not all(name[len(prefix) :].isdigit() for name in names):
        prefix = re.sub(r"[^\W_]*$", "", prefix)
    rests = [name[len(prefix) :] for name in names]
    suffix = re.sub(r"[^\W_]*$", "", _common_start([rest[::-1] for rest in rests]))
    return [rest[: len(rest) - len(suffix)].casefold() for rest in rests]


def _numbers(names: Sequence[str]) -> list[int] | None:
    for spelling in (names, _stems(names)):
        numbers = [number for number in map(_number, spelling) if number is not None]
        if len(set(numbers)) == len(names):
            return numbers
    return None


def column_names(scores: Any) -> list[str] | None:
    """A data frame's, unless they are only the places 0, 1, 2..."""
    columns = list(getattr(scores, "column_names", getattr(scores, "columns", ())))
    unnamed = len(columns) < 2 or all(c == k and c is not True for k, c in enumerate(columns))
    return None if unnamed else [str(column) for column in columns]


def listed_names(class_names: ClassNames) -> list[str]:
    """From a list, or from a mapping either way between names and indices, such as `id2label`."""
    if isinstance(class_names, Mapping):
        for pairs in (class_names.items(), [pair[::-1] for pair in class_names.items()]):
            names = {_number(index): str(name) for index, name in pairs}
            if set(names) == set(range(len(class_names))):
                return [names[index] for index in range(len(names))]
    elif not isinstance(class_names, set):
        return [str(name.item() if torch.is_tensor(name) else name) for name in class_names]
    raise ValueError(
        "class_names must be a list in the order of the score columns, or map each index from 0 "
        f"to its name; got {class_names!r:.200}"
    )


def _shown(names: Sequence[object]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:8]) + (", ..." if len(names) > 8 else "")


@dataclass(frozen=True)
class Classes:
    """What is known of the classes' names. Every list is in the order of the classes."""

    count: int
    names: list[str] | None = None  # as given, or as text labels spell them
    columns: list[str] | None = None  # of the first data frame
    numbers: list[int] | None = None  # what labels call the classes, if such as 1..K or ±1
    features: bool = False  # whether the columns are features, and so name no class

    def named(self, class_names: ClassNames | None) -> "Classes":
        if class_names is None:
            return self
        names = listed_names(class_names)
        if len(names) != self.count:
            raise ValueError(
                f"class_names must name each of the {self.count} classes; got {len(names)} names"
            )
        if self._places(names, whole=True, by_index=False) not in (None, list(range(self.count))):
            raise ValueError(
                f"the rows so far have their classes in the order {_shown(self.shown)}, not "
                f"{_shown(names)}. Give ShiftStatistics the class_names when you create it."
            )
        return replace(self, names=names)

    def merged(self, other: "Classes") -> "Classes":
        """What either knows, if their rows can be added."""
        for ours, theirs in ((self.names, other.names), (self.columns, other.columns)):
            if ours and theirs and ours != theirs:
                raise ValueError(
                    f"rows with the columns {_shown(ours)} and {_shown(theirs)} cannot merge. "
                    "Give every ShiftStatistics the same class_names."
                )
        merged = self.named(other.names or other._titles)
        parts = ("names", "columns", "numbers")
        return replace(merged, **{p: getattr(self, p) or getattr(other, p) for p in parts})

    @property
    def _titles(self) -> list[str] | None:
        return None if self.features else self.columns

    @property
    def shown(self) -> list[str]:
        return list(self.names or self._titles or map(str, range(self.count)))

    @cached_property
    def _spellings(self) -> list[dict[str, int]]:
        """Ways to spell the classes. A name that two classes share stands for neither."""
        known = [names for names in (self.names, self._titles) if names]
        spellings = []
        for names in known + [_stems(names) for names in known]:
            places: dict[str, int] = {}
            for place, name in enumerate(names):
                places[name] = -1 if name in places else place
            spellings.append({name: place for name, place in places.items() if place >= 0})
        return spellings

    def _readings(
        self, keys: Sequence[Any], whole: bool, by_index: bool = True
    ) -> Iterator[list[int | None]]:
        """Each key's class, under every way to read the keys, the most literal first."""
        texts = [str(key) for key in keys]
        forms = [texts, [text.casefold() for text in texts]] + ([_stems(texts)] if whole else [])
        by_text = [[s.get(text) for text in form] for form in forms for s in self._spellings]
        meanings = ([self.numbers] if self.numbers else []) + [range(self.count)] * by_index
        tables: list[dict[int | None, int]] = [{n: k for k, n in enumerate(m)} for m in meanings]
        by_number = [[t.get(_number(text)) for text in form] for form in forms for t in tables]
        numeric = all(isinstance(key, Integral) for key in keys)
        yield from by_number + by_text if numeric else by_text + by_number

    def _places(self, keys: Sequence[Any], whole: bool, by_index: bool = True) -> list[Any] | None:
        readings = self._readings(keys, whole, by_index)
        return next((r for r in readings if None not in r and len(set(r)) == len(r)), None)

    def knows(self, key: object) -> bool:
        return self._places([key], whole=False) is not None

    def with_columns(self, scores: Any, name: str) -> "Classes":
        """These classes, with the column names of `scores` if it is the first data frame."""
        columns = None if self.columns else column_names(scores)
        if columns is None or not (self.features or len(columns) == self.count):
            return self
        order = self.column_order(scores, name)
        return replace(self, columns=columns if order is None else [columns[k] for k in order])

    def column_order(self, scores: Any, name: str) -> list[int] | None:
        """Where each class stands among the columns of `scores`; None if already in its place."""
        columns = column_names(scores)
        if columns is None or columns in (self.columns, self.names):
            return None
        if self.features and self.columns is None:
            return None
        known = Classes(len(self.columns), self.columns) if self.features and self.columns else self
        places = known._places(columns, whole=True)
        if places is not None and len(places) == known.count:
            return None if places == sorted(places) else np.argsort(places).tolist()
        misplaced = any(s.get(c, k) != k for s in self._spellings for k, c in enumerate(columns))
        if self.columns or misplaced:
            raise ValueError(
                f"{name} has the columns {_shown(columns)}, but should have {_shown(known.shown)}. "
                "Select or rename its columns, or pass .to_numpy() to go by place."
            )
        return None

    def with_labels(self, labels: Any, table: Tensor, inputs: str) -> "Classes":
        """These classes, as the first labels call them. `table` holds those rows' scores."""
        titles = self.names or self._titles
        numbers = titles and _numbers(titles)
        if torch.is_tensor(labels) and not (numbers and labels.is_cpu):
            return self
        values = label_array(labels)
        if values.dtype.kind != "U":
            if not numbers or set(numbers) == set(range(self.count)):
                return self
            seen = set(np.unique(values).tolist()) - {IGNORED}
            as_indices = titles != self._titles and seen <= set(range(self.count))
            return self if as_indices or seen - set(numbers) else replace(self, numbers=numbers)
        texts = [text for text in np.unique(values).tolist() if text not in _NO_CLASS]
        readings = self._readings(texts, whole=False, by_index=False)
        if self.names or len(texts) != self.count or any(set(r) != {None} for r in readings):
            return self
        categories = getattr(getattr(labels, "dtype", None), "categories", ())
        numbered = dict(zip(_numbers(texts) or (), texts, strict=False))
        for names in ([*map(str, categories)], [numbered[n] for n in sorted(numbered)], texts):
            named = replace(self, names=names)
            if sorted(names) == texts and (
                self.features or _scores_agree(table, named.indices(values, "labels"), inputs)
            ):
                return named
        return self

    def indices(self, labels: Any, name: str, first_row: int = 0) -> Any:
        """Labels as class indices, in the same shape. A missing one becomes `UNLABELLED`."""
        if torch.is_tensor(labels) and self.numbers is None:
            return labels
        values = label_array(labels)
        if values.dtype.kind != "U" and self.numbers is None:
            return (
                np.where(np.isnan(values), UNLABELLED, values) if values.dtype == float else values
            )
        distinct, inverse = np.unique(values, return_inverse=True)
        keys = distinct.tolist()
        readings = list(self._readings(keys, whole=False, by_index=self.numbers is None))
        if values.dtype.kind != "U":
            readings = [[{n: k for k, n in enumerate(self.numbers or ())}.get(key) for key in keys]]
        places = min(readings, key=lambda reading: reading.count(None))
        for k, key in enumerate(keys):
            if places[k] is None:
                places[k] = _NO_CLASS.get(str(key).removesuffix(".0"))
        unknown = np.array([place is None for place in places], bool)[inverse.reshape(-1)]
        if unknown.any():
            wanted = "whole numbers, unless class_names= names the score columns in their order"
            if self.names or self._titles:
                wanted = f"among {_shown(self.numbers or self.shown)}"
            row = int(unknown.argmax())
            got = values.flat[row].item()
            raise BadRowError(name, first_row + row, "label", f"{wanted}; got {got!r:.40}")
        return np.array(places, int)[inverse].reshape(values.shape)

    def in_order(self, shares: Any, name: str) -> Any:
        """A dict's or a Series' values in class order, with 0 for a class that it leaves out."""
        if not hasattr(shares, "items"):
            return shares
        keys, values = [key for key, _ in shares.items()], [value for _, value in shares.items()]
        places = self._places(keys, whole=len(keys) == self.count)
        if places is None:
            raise ValueError(
                f"{name} has shares for {_shown(keys)}, but the classes are {_shown(self.shown)}. "
                "Pass class_names=, or a plain list in the order of the score columns."
            )
        by_place = dict(zip(places, values, strict=True))
        return [by_place.get(place, 0) for place in range(self.count)]


def label_array(labels: Any) -> np.ndarray:
    """Labels as an array of numbers or of text."""
    try:
        values = np.asarray(labels.detach().cpu().double() if torch.is_tensor(labels) else labels)
    except ValueError:  # ragged lists
        values = np.fromiter(labels, object)
    if values.dtype != object:
        return values.astype(str) if values.dtype.kind in "ST" else values
    kinds = set(map(type, values.flat))
    if any(issubclass(kind, list | tuple | set | np.ndarray) for kind in kinds):
        raise BadRowError("the labels", None, "multi_label")
    if not any(issubclass(kind, str) for kind in kinds):
        with suppress(TypeError, ValueError):
            return values.astype(float)
    return values.astype(str)


def _scores_agree(table: Tensor, labels: np.ndarray, inputs: str) -> bool:
    """Whether no two classes would score higher on their own rows if they swapped columns."""
    scores, places = table.cpu().float(), torch.from_numpy(labels).reshape(-1)
    if len(scores) != len(places):
        return True  # the shapes are reported later
    if inputs == "logits":
        scores = scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid()
    scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
    scores, places = scores[places >= 0].nan_to_num(), places[places >= 0]
    means = scores.new_zeros(2 * scores.shape[1:]).index_add_(0, places, scores)
    means /= means.sum(1, keepdim=True)
    own = means.diagonal()
    return bool((own + own[:, None] >= means + means.mT).all())
