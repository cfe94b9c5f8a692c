"""What correcting a classifier's outputs would gain."""

from torch import Tensor, nn

from ..calibration.map import Calibration
from ..core.numerics import piece_rows
from ..core.rows import Rows
from .samples import at_most

MOST_VALUES = 2**24  # of the target's scores that are read


def accuracy_gain(
    calibration: Calibration, mix: Tensor, target: Rows, alignment: nn.Module | None = None
) -> float:
    """How much likelier, by the corrected posterior, its top class is than the model's own."""
    rows = at_most(target, max(2000, MOST_VALUES // target.num_classes), seed=0)
    step, total = piece_rows(rows.num_classes, mix.device), 0.0
    for start in range(0, len(rows), step):
        log_probs = rows[start : start + step].dense().double()
        likelihood = calibration.log_likelihood(log_probs)
        posterior = ((alignment(likelihood) if alignment else likelihood) + mix.log()).softmax(1)
        kept = posterior.gather(1, log_probs.argmax(1, keepdim=True))
        total += float(posterior.amax(1).sum() - kept.sum())
    return total / len(rows)
