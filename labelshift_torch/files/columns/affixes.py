"""Columns whose names differ in one part only, such as `prob_cat` and `prob_dog`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..spelling import clean, folded

BOUNDARY = re.compile(r"^|$|(?<=[\W_])|(?=[\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])")
MOST_CUTS = 10  # from each end of a name
SEPARATORS = " _.:"


@dataclass(frozen=True)
class ScoreGroup:
    """Scores that may be one model's classes."""

    headings: list[str]  # columns, or the entries of `vector`
    names: list[str]  # the part of each heading that differs
    affix: str  # the rest, with the vector's name
    values: np.ndarray  # [n, len(headings)] sampled rows
    vector: str | None = None
    closed: bool = False  # whether all are known to be classes

    def __len__(self) -> int:
        return len(self.headings)

    def __getitem__(self, places: Sequence[int] | np.ndarray) -> "ScoreGroup":
        headings, names = ([each[p] for p in places] for each in (self.headings, self.names))
        return replace(self, headings=headings, names=names, values=self.values[:, places])

    @property
    def is_bare(self) -> bool:
        """Whether the headings are the names, with nothing around them."""
        return self.names == list(map(clean, self.headings))

    @property
    def columns(self) -> list[str]:
        return self.headings if self.vector is None else [self.vector]


def groups_of(
    columns: dict[str, np.ndarray], entries: dict[str, list[str]], closed: bool
) -> Iterator[ScoreGroup]:
    """Each way to read the columns as groups. With `closed`, plain columns all belong together."""
    plain = [name for name, values in columns.items() if values.ndim == 1]
    if len(plain) > 1:
        values = np.stack([columns[name] for name in plain], 1)
        yield from _by_affix(ScoreGroup(plain, plain, "", values, None, closed))
    for name, values in columns.items():
        if values.ndim == 2:
            headings = entries.get(name) or [str(k) for k in range(values.shape[1])]
            yield from _by_affix(ScoreGroup(headings, headings, name, values, name, True))


def _by_affix(whole: ScoreGroup) -> Iterator[ScoreGroup]:
    members: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for place, heading in enumerate(map(clean, whole.headings)):
        cuts = sorted({found.start() for found in BOUNDARY.finditer(heading)})
        for start in cuts[:MOST_CUTS]:
            for end in cuts[-MOST_CUTS:]:
                name = heading[start:end]
                if name == heading or (name and name == name.strip(SEPARATORS)):
                    members[folded(heading[:start]), folded(heading[end:])].setdefault(place, name)
    for affixes, names in members.items():
        if len(names) == len(whole) or (len(names) > 1 and not whole.closed):
            affix = " ".join([whole.affix, *affixes]).strip()
            yield replace(whole[list(names)], names=list(names.values()), affix=affix)
