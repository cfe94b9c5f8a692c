"""Class mixes for simulated label shift, and drawing rows that follow one.

The first three shifts are those of Lipton, Wang and Smola (2018).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.inputs import as_labels, as_prior, as_tensor

Seed = int | np.random.Generator


def tweak_one(num_classes: int, rho: float, label: int = 0) -> Tensor:
    """One class has the share `rho`, and the other classes split the rest evenly.

    Args:
        num_classes: K, at least 2.
        rho: that share, from 0 to 1.
        label: that class.

    Returns:
        The mix [K], in float64.

    Raises:
        ValueError: an argument is out of its range.

    >>> tweak_one(3, rho=0.8, label=1)
    tensor([0.1000, 0.8000, 0.1000], dtype=torch.float64)
    """
    _check(num_classes, label, "rho", rho, 0 <= rho <= 1, "from 0 to 1")
    mix = torch.full((num_classes,), (1 - rho) / (num_classes - 1), dtype=torch.float64)
    mix[label] = rho
    return mix


def dirichlet(num_classes: int, alpha: float, seed: Seed = 0) -> Tensor:
    """A draw from the symmetric Dirichlet(`alpha`). The smaller `alpha`, the larger the shift.

    Args:
        num_classes: K, at least 2.
        alpha: the concentration, above 0.
        seed: a number, or a NumPy generator.

    Returns:
        The mix [K], in float64.

    Raises:
        ValueError: an argument is out of its range.

    >>> dirichlet(2, alpha=1e6).round(decimals=2)
    tensor([0.5000, 0.5000], dtype=torch.float64)
    """
    _check(num_classes, 0, "alpha", alpha, 0 < alpha < math.inf, "above 0")
    return torch.from_numpy(np.random.default_rng(seed).dirichlet(np.full(num_classes, alpha)))


def knock_out(num_classes: int, fraction: float, label: int = 0) -> Tensor:
    """An even mix, from which one class loses some of its rows.

    Args:
        num_classes: K, at least 2.
        fraction: how much it loses, from 0 to 1.
        label: that class.

    Returns:
        The mix [K], in float64.

    Raises:
        ValueError: an argument is out of its range.

    >>> knock_out(3, fraction=0.5)
    tensor([0.2000, 0.4000, 0.4000], dtype=torch.float64)
    """
    _check(num_classes, label, "fraction", fraction, 0 <= fraction <= 1, "from 0 to 1")
    mix = torch.ones(num_classes, dtype=torch.float64)
    mix[label] = 1 - fraction
    return mix / mix.sum()


def long_tail(num_classes: int, ratio: float) -> Tensor:
    """Shares that fall geometrically from the first class to the last.

    Args:
        num_classes: K, at least 2.
        ratio: the first share over the last, above 0. Below 1 the shares rise.

    Returns:
        The mix [K], in float64.

    Raises:
        ValueError: an argument is out of its range.

    >>> long_tail(2, ratio=9)
    tensor([0.9000, 0.1000], dtype=torch.float64)
    """
    _check(num_classes, 0, "ratio", ratio, 0 < ratio < math.inf, "above 0")
    mix = ratio ** -torch.linspace(0, 1, num_classes, dtype=torch.float64)
    return mix / mix.sum()


def resample(labels: Any, prior: Any, rows: int | None = None, seed: Seed = 0) -> Tensor:
    """Choose rows whose class mix is `prior`, to rounding.

    A class's rows repeat, evenly, only once all of them are taken.

    Args:
        labels: [n] class indices.
        prior: [K] the mix, as shares or counts.
        rows: how many to choose; by default as many as there can be with no row taken twice.
        seed: a number, or a NumPy generator.

    Returns:
        Shuffled indices [rows] into `labels`, on its device.

    Raises:
        ValueError: `prior` gives a share to a class with no row, or `rows` is under 1.

    >>> labels = torch.arange(100) % 2
    >>> labels[resample(labels, [0.8, 0.2], rows=10)].bincount()
    tensor([8, 2])
    """
    cpu, rng = torch.device("cpu"), np.random.default_rng(seed)
    mix = as_prior(prior, "prior", len(prior), cpu).numpy()
    classes = as_labels(labels, "labels", len(labels), len(mix), cpu).numpy()
    available = np.bincount(classes, minlength=len(mix))
    missing = np.flatnonzero((available == 0) & (mix > 0))
    if len(missing):
        raise ValueError(f"prior gives class {missing[0]} a share, but labels has no row of it")
    if rows is None:
        most = (available[mix > 0] / mix[mix > 0].clip(1e-300)).min()
        counts = np.minimum(np.round(mix * most).astype(int), available)
    elif rows < 1:
        raise ValueError(f"rows must be at least 1, or None, but is {rows}")
    else:
        counts = np.diff(np.round(np.cumsum(mix) * rows).astype(int), prepend=0)
    picked = [
        np.resize(rng.permutation(np.flatnonzero(classes == k)), n) for k, n in enumerate(counts)
    ]
    indices = torch.from_numpy(rng.permutation(np.concatenate(picked)))
    return indices.to(as_tensor(labels, "labels").device)


def _check(num_classes: int, label: int, name: str, value: float, valid: bool, limit: str) -> None:
    if num_classes < 2:
        raise ValueError(f"num_classes must be at least 2, but is {num_classes}")
    if not 0 <= label < num_classes:
        raise ValueError(f"label must be from 0 to {num_classes - 1}, but is {label}")
    if not valid:
        raise ValueError(f"{name} must be {limit}, but is {value}")
