"""Predictions as files. Carried columns keep their names, types and values."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np


class Predictions(NamedTuple):
    carried: dict[str, Any]  # NumPy or Arrow arrays
    probabilities: np.ndarray  # [n, K]
    decided: dict[str, np.ndarray]  # [n], or a mask of classes [n, K]


def free_names(wanted: Sequence[str], carried: Collection[str]) -> list[str]:
    """Names for our own columns. One that is taken gives way, as `corrected_NAME`."""
    taken, names = set(carried), []
    for name in wanted:
        while name in taken:
            name = f"corrected_{name}"
        taken.add(name)
        names.append(name)
    return names
