"""Names as people type them: the same name in another case, or with other spaces and accents."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from unicodedata import normalize

REMEMBERED = 2**16  # names; each is compared under many readings of a file


def clean(value: Any) -> str:
    """A name or label as text, the same however its accents and spaces were typed."""
    return "" if value is None else _clean(str(value))


@lru_cache(REMEMBERED)
def _clean(text: str) -> str:
    return " ".join(normalize("NFC", text).split())


def folded(name: Any) -> str:
    return clean(name).casefold()


def words(name: str) -> list[str]:
    """The runs of letters in a name, such as "raw" and "prediction" in "rawPrediction_2"."""
    return re.findall(r"[^\W\d_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


@lru_cache(REMEMBERED)
def whole_number(text: str) -> int | None:
    """The whole number in "3", "03", "3.0" or "3,00"."""
    try:
        number = float(text.replace(",", ".").replace("−", "-").replace("_", " "))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def label_text(value: Any) -> str:
    """A label cell as text, which is empty for a missing one."""
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    return clean(value.decode(errors="replace") if isinstance(value, bytes) else value)


@lru_cache(REMEMBERED)
def _number_or_words(name: str) -> int | str:
    """R and databases turn the spaces and signs in a column's name into dots or underscores."""
    number = whole_number(name)
    return re.sub(r"[\W_]+", "_", folded(name)) if number is None else number


def find_names(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Where each wanted name stands in `names`. A loose spelling counts where it fits only one."""
    places: list[int | None] = [None] * len(wanted)
    for key in (clean, folded, _number_or_words):
        if None not in places:
            break
        known = _places_by(key, tuple(names))
        for index, name in enumerate(wanted):
            if places[index] is None and (place := known.get(key(name))) is not None:
                places[index] = place if _same_signs(name, names[place]) else None
    return places


@lru_cache(16)  # a wide header is searched many times
def _places_by(key: Callable[[str], Any], names: tuple[str, ...]) -> dict[Any, int]:
    keys = [key(name) for name in names]
    counts = Counter(keys)
    return {each: place for place, each in enumerate(keys) if counts[each] == 1}


def _same_signs(one: str, other: str) -> bool:
    """Signs may have been replaced by dots, but "A+" is not "A-"."""
    signs = [re.sub(r"[\w\s.]", "", clean(name)) for name in (one, other)]
    return signs[0] == signs[1] or not all(signs) or whole_number(one) is not None


def listed(names: Sequence[str], most: int = 6) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
