"""Deferring the weights while a model that began untrained is still learning.

Even the true weights slow such a model down, and its first estimates can be far off and then keep
it from ever learning a class. So the weights wait, as in deferred re-weighting (Cao et al. 2019).
"""

from ..calibration.fit import fit_rows
from ..core.counts import class_counts
from ..core.rows import Rows

# Skills: balanced accuracy, from 0 at chance to 1. They come from token and parity tasks trained
# from scratch (scripts/benchmark_from_scratch.py).
TRAINED = 0.3  # at the start; a random layer seldom has more, and an MLP on CIFAR-10 has 0.47
USEFUL = 0.1
ENOUGH = (0.8, 0.95)  # the weights come in over this range, since little is left to learn
STALLED = 0.04  # gained over the latter half of the run so far
RAPID = 0.3  # of the way to a perfect skill, in one interval: what is left is then no noise
LAST_PART = 0.25  # of a run of known length, which is weighted if the model is of any use


def skill(rows: Rows, calibrated: bool = False) -> float:
    """Of labelled `rows`, with the classes' biases taken out or, if `calibrated`, all it can."""
    counts, table = rows.label_counts(), rows.values
    if rows.top is None and calibrated:
        table = fit_rows(rows, "shrunk", None).log_likelihood(table.double())
    elif rows.top is None:
        table = table - ((1 / counts)[rows.labels] @ table.double()) / counts.count_nonzero()
    hits = class_counts(rows.labels, len(counts), rows.at_labels(table) >= table.amax(1))  # type: ignore[arg-type]
    ties = (table.amax(1) == table.amin(1)).double().mean()
    chance = 1 / max(2, int(counts.count_nonzero()))
    return float(((hits / counts).nanmean() - ties - chance) / (1 - chance))


def readiness(skills: list[float], rows: Rows, epochs: float | None) -> float:
    """How much of the weights to use, from 0 to 1, given the `skills` at each estimate so far."""
    done, now = len(skills) - 1, skills[-1]
    if skills[0] >= TRAINED or (done and now >= USEFUL and now - skills[done // 2] < STALLED):
        return 1.0
    if done > 1 and now < ENOUGH[1] and now - skills[-2] > RAPID * (1 - skills[-2]):
        return float(epochs is not None and done >= epochs)  # only once there is no more training
    best = max(now, skill(rows, calibrated=True))
    if epochs is not None and done + 1 > (1 - LAST_PART) * epochs and best >= USEFUL:
        return 1.0
    return min(1.0, max(0.0, (best - ENOUGH[0]) / (ENOUGH[1] - ENOUGH[0])))
