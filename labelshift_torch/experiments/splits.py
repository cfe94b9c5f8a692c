"""Training, validation, target and held-out rows that share no image."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .datasets import Data
from .shifts import resample

HELD_OUT_SHARE = 0.3  # of the test split; the target is drawn from the rest


@dataclass(frozen=True)
class Splits:
    """Row indices into a `Data`. The first two come from its training split."""

    train: np.ndarray
    validation: np.ndarray
    target_pool: np.ndarray
    held_out: np.ndarray  # for scoring only: no estimate sees these rows

    def draw_target(self, data: Data, mix: Tensor, rows: int | None, seed: int) -> np.ndarray:
        """Rows of the target pool with the class mix `mix`; see `resample` for `rows`."""
        return self.target_pool[resample(data.labels[self.target_pool], mix, rows, seed).numpy()]


def split(
    data: Data,
    seed: int = 0,
    source_mix: Tensor | None = None,
    validation_share: float = 0.2,
    source_rows: int | None = None,
) -> Splits:
    """Split each class at random, after thinning the source to `source_mix` and `source_rows`.

    Every class keeps a training and a validation image, since weights need a source share above 0.
    """
    rng = np.random.default_rng([seed, 0])
    labels, is_test = data.labels[:: data.copies], data.is_test[:: data.copies]
    kept = labels[~is_test]
    for name, part in (("training", kept), ("test", labels[is_test])):
        counts = np.bincount(part, minlength=data.num_classes)
        if counts.min() < 2:
            raise ValueError(
                f"class {data.class_names[counts.argmin()]!r} has {counts.min()} {name} rows, "
                "but a study needs at least 2 of each class"
            )
    if source_mix is not None:
        kept = kept[resample(kept, source_mix).numpy()]
    thinning = min(1, (source_rows or np.inf) / (len(kept) * data.copies))
    counts = np.round(np.bincount(kept, minlength=data.num_classes) * thinning).astype(int).clip(2)

    def divide(images: np.ndarray, share: float) -> list[np.ndarray]:
        return np.split(images, [np.clip(round(len(images) * (1 - share)), 1, len(images) - 1)])

    by_class = []
    for label, count in enumerate(counts):
        source = rng.permutation(np.flatnonzero((labels == label) & ~is_test))[:count]
        test = rng.permutation(np.flatnonzero((labels == label) & is_test))
        by_class.append(divide(source, validation_share) + divide(test, HELD_OUT_SHARE))
    images = (np.concatenate(part)[:, None] for part in zip(*by_class, strict=True))
    return Splits(
        *(rng.permutation((i * data.copies + np.arange(data.copies)).ravel()) for i in images)
    )


def class_mix(data: Data, rows: np.ndarray) -> np.ndarray:
    return np.bincount(data.labels[rows], minlength=data.num_classes) / len(rows)


def accuracy_under(mix: np.ndarray, predictions: np.ndarray, labels: np.ndarray) -> float:
    """Accuracy on a target with this mix: each class's recall on these rows, times its share."""
    hits = np.bincount(labels, predictions == labels, len(mix))
    return float(mix @ (hits / np.bincount(labels, minlength=len(mix)).clip(1)))
