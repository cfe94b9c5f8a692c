"""What sampled values say of columns: whether they are scores, and whose.

Each test errs on the side of saying nothing. The constants were set by hand, and checked on the
outputs of 27 real classifiers with 2 to 100 classes: none led to a wrong reading.
"""

import numpy as np

from .preview import is_whole

SURE = 3.5  # standard errors
SUM_TOLERANCE = 0.02  # of probabilities saved with two decimals
EXACT_SUM = 1e-4
MOST_FITTED = 2000  # columns, since the fit takes their number squared
LEAST_RANKED = 30  # rows
SPREAD_RATIO = 8  # no real class's logits vary this much more, or less, than the others'


def finite(values: np.ndarray) -> np.ndarray:
    """Infinities become the extremes, and gaps the median, of the other values."""
    known = values[np.isfinite(values)]
    if len(known) in (0, values.size):
        return values if len(known) else np.zeros_like(values)
    return np.nan_to_num(values, nan=np.median(known), posinf=known.max(), neginf=known.min())


def are_probabilities(values: np.ndarray) -> bool:
    values = values.reshape(len(values), -1)
    within = ((values >= -SUM_TOLERANCE) & (values <= 1 + SUM_TOLERANCE)).all(1)
    if values.shape[1] > 1:
        within &= np.abs(values.sum(1) - 1) <= SUM_TOLERANCE * np.sqrt(values.shape[1])
    return bool(within.mean() >= 0.9)


def are_fractions(values: np.ndarray) -> bool:
    return not ((values < 0) | (values > 1)).any()


def are_ranked(values: np.ndarray) -> bool:
    """Whether every row is sorted. Two columns may be so because one class is rare."""
    steps = np.diff(finite(values), axis=1)
    return (
        values.shape[1] > 2
        and len(values) >= LEAST_RANKED
        and bool((steps < 0).any(1).all() and (steps <= 0).all())
    )


def could_be_one_score(values: np.ndarray) -> bool:
    """Probabilities stay under 1, and logits go under 0."""
    return are_probabilities(values) or bool((values < 0).any())


def distribution_among(values: np.ndarray) -> np.ndarray | None:
    """A mask of the columns [n, F] that make up probabilities, or their logarithms."""
    with np.errstate(over="ignore"):
        kinds = values, np.exp(values)
    for table in kinds:
        chosen = ((table >= -SUM_TOLERANCE) & (table <= 1 + SUM_TOLERANCE)).mean(0) > 0.9
        table = np.nan_to_num(table).clip(0, 1)
        chosen &= (np.ptp(table, axis=0) > 0) | (table[0] < SUM_TOLERANCE)  # no constant
        exact = np.median(np.abs(table[:, chosen].sum(1) - 1)) < EXACT_SUM
        if not exact and 1 < chosen.sum() < min(MOST_FITTED, len(table)):
            # The weights that bring each row to 1 are 1 for a class, and 0 for any other column.
            weights = np.linalg.lstsq(table[:, chosen], np.ones(len(table)), rcond=None)[0]
            needless = (np.abs(weights) < 0.5) & (table[:, chosen].max(0) > SUM_TOLERANCE)
            chosen[chosen] = ~needless
        if chosen.sum() > 1 and are_probabilities(table[:, chosen]):
            return chosen
    return None


def resembling(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A mask of the columns [n, F] whose level and spread are like those of `scores` [n, K]."""
    values, scores = finite(values), finite(scores)
    low, high = np.median(scores.min(0)), np.median(scores.max(0))
    level, spread, usual = np.median(values, 0), values.std(0), np.median(scores.std(0))
    alike = (2 * low - high <= level) & (level <= high + (high - low) / 4)
    alike &= (usual / SPREAD_RATIO <= spread) & (spread <= usual * SPREAD_RATIO)
    return alike if is_whole(scores) else alike & (values != values.round()).any(0)


def mostly_highest(values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A mask of the columns that would be predicted for most rows, were they classes."""
    return (finite(values) >= finite(scores).max(1, keepdims=True)).mean(0) > 0.5


class Separation:
    """How much higher each column [n, K] is on the rows of each label, by ranks."""

    def __init__(self, values: np.ndarray, codes: np.ndarray, centred: bool = True) -> None:
        values = finite(values)
        if values.shape[1] == 1:
            values = np.hstack([-values, values])
        if centred:  # logits mean the same whatever is added to a row
            values = values - values.mean(1, keepdims=True)
        ranks = np.stack([_ranks(column) for column in values.T], 1)
        spread = ranks.std(0)
        self.varies = spread > 0
        standard = (ranks - ranks.mean(0)) / np.where(self.varies, spread, 1)
        self.labels, codes, self.rows = np.unique(codes, return_inverse=True, return_counts=True)
        sums = np.zeros((len(self.labels), values.shape[1]))
        np.add.at(sums, codes, standard)
        self.means = sums / self.rows[:, None]
        others = np.maximum(len(codes) - self.rows, 1)
        self.gaps = self.means * (len(codes) / others)[:, None]  # to the other labels' rows
        self.errors = np.sqrt(1 / self.rows + 1 / others)

    def _own(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each label's gap in its own column, with the standard error; -1 marks no column."""
        known = self._known(places)
        return self.gaps[known, places[self.labels][known]], self.errors[known]

    def _known(self, places: np.ndarray) -> np.ndarray:
        return (places[self.labels] >= 0) & self.varies[places[self.labels]]

    def supports(self, places: np.ndarray) -> bool:
        """Whether labels score higher in their own columns, on the whole."""
        gaps, errors = self._own(places)
        return bool((gaps / errors).sum() > SURE * np.sqrt(len(gaps)))

    def contradicts(self, places: np.ndarray) -> bool:
        """Whether a label scores lower in its own column, or labels clearly belong in others."""
        gaps, errors = self._own(places)
        clear = self.clear_places(len(places))
        best = self.gaps.max(1)[self._known(places)]
        if ((best - gaps > 2 * SURE * errors) & (gaps < best / 3)).sum() > 1:
            return True
        return bool(
            (gaps < -SURE * errors).any() or (clear is not None and (clear != places).any())
        )

    def has_bystander(self, places: np.ndarray) -> bool:
        """Whether one column tells its label far less well than another does."""
        gaps, errors = self._own(places)
        return bool(len(gaps) and (gaps + SURE * errors < gaps.max() / 2).any())

    def clear_places(self, labels: int, errors: float = SURE) -> np.ndarray | None:
        """Each label's column, if in each a label of its own leads by so many standard errors."""
        if self.means.shape != (labels, labels) or labels < 2:
            return None
        second, first = self.means.argsort(0)[-2:]
        columns = np.arange(labels)
        lead = self.means[first, columns] - self.means[second, columns]
        sure = lead > errors * np.sqrt(1 / self.rows[first] + 1 / self.rows[second])
        return first.argsort() if sure.all() and len(set(first)) == labels else None


def _ranks(column: np.ndarray) -> np.ndarray:
    _, places, ties = np.unique(column, return_inverse=True, return_counts=True)
    return (ties.cumsum() - ties / 2)[places]
