"""An estimate for each site or month, and how rows find theirs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from .estimate import Estimate

MISSING = ("None", "nan", "<NA>", "NaT")
DATE_FORMATS = (
    *("%Y-%m", "%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%d %H:%M:%S", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y"),
    *("%m/%Y", "%b %Y", "%B %Y", "%b-%y", "%d %b %Y", "%b", "%B"),
)


def group_name(key: Any) -> str:
    """The text by which a group is found, whatever type its key came in."""
    if isinstance(key, np.datetime64):
        key = key.astype("datetime64[us]")
    if isinstance(key, np.generic | torch.Tensor):
        key = key.item()
    if isinstance(key, datetime) and str(key) != "NaT" and key.time() == time():
        return key.date().isoformat()
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


def distinct_groups(groups: Any, shape: Sequence[int]) -> tuple[list[Any], np.ndarray]:
    """The keys, and the place among them of each row of scores [*shape, K], flattened."""
    values = np.asarray(groups.cpu() if torch.is_tensor(groups) else groups)
    if values.shape != tuple(shape[: values.ndim]):
        raise ValueError(
            f"groups must hold one key for each of the {shape[0]} rows; got shape "
            f"{list(values.shape)}. Join several columns into one."
        )
    if values.dtype == object:
        seen: dict[Any, int] = {}
        places = np.array([seen.setdefault(key, len(seen)) for key in values.flat], int)
        keys = list(seen)
    else:
        distinct, places = np.unique(values, return_inverse=True)
        keys = (
            distinct.astype("datetime64[us]") if values.dtype.kind == "M" else distinct
        ).tolist()
    return keys, places.reshape(-1).repeat(int(np.prod(shape[values.ndim :])))


def _dates(names: Sequence[str]) -> list[datetime] | None:
    for form in DATE_FORMATS:
        with suppress(ValueError):
            return [datetime.strptime(name, form) for name in names]
    return None


def reading_order(names: Sequence[str]) -> list[int]:
    """By date or by number, or else as text in which "site 2" comes before "site 10"."""
    keys: Sequence[Any] | None = _dates(names)
    with suppress(ValueError):
        keys = keys or [float(name) for name in names]
    if not keys:
        parts = (enumerate(re.split(r"(\d+)", name)) for name in names)
        keys = [[int(part) if k % 2 else part for k, part in name] for name in parts]
    return sorted(range(len(names)), key=keys.__getitem__)


class Groups(Mapping[Any, "Estimate"]):
    """Each group's `Estimate`, in order of date, number or name. Each is made on first use."""

    def __init__(
        self, keys: Sequence[Any] = (), make: Callable[[int], "Estimate"] = [].__getitem__
    ) -> None:
        self._keys, self._make = list(keys), make
        self._places = {group_name(key): place for place, key in enumerate(keys)}
        self._made: dict[int, Estimate] = {}

    def __getitem__(self, key: Any) -> "Estimate":
        place = self._places[group_name(key)]
        if place not in self._made:
            self._made[place] = self._make(place)
        return self._made[place]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"Groups({self.names!r:.500})"

    @property
    def names(self) -> list[str]:
        return list(self._places)

    @property
    def are_dates(self) -> bool:
        return _dates(self.names) is not None

    def rows_of(self, groups: Any, shape: Sequence[int]) -> Iterator[tuple[Any, torch.Tensor]]:
        """Each key in `groups`, and the places of its rows among scores [*shape, K], flattened."""
        if not self:
            raise ValueError("this estimate has no groups; pass groups= to estimate")
        keys, places = distinct_groups(groups, shape)
        order = torch.from_numpy(places.argsort(kind="stable"))
        return zip(keys, order.split(np.bincount(places).tolist()), strict=True)

    def stored_keys(self) -> list[str | int]:
        return [key if type(key) in (int, bool) else group_name(key) for key in self]

    def changed(self, change: Callable[["Estimate"], "Estimate"]) -> "Groups":
        return Groups(self._keys, lambda place: change(self[self._keys[place]]))
