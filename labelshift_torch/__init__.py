"""Estimate and correct label shift in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.correction import correct as correct
    from .core.least_squares import solve_weights as solve_weights
    from .estimation.arrays import estimate as estimate
    from .estimation.result import Estimate as Estimate
    from .estimation.statistics import ShiftStatistics as ShiftStatistics

__version__ = "0.1.0"

# Names load on first use, so that Lightning, matplotlib and even torch load only when needed.
_HOMES = {
    "BBSE": "estimators.confusion",
    "KL": "estimators.confusion",
    "MLLS": "estimators.likelihood",
    "MMD": "estimators.matching",
    "RLLS": "estimators.confusion",
    "Adversarial": "estimators.matching",
    "Auto": "estimators.likelihood",
    "DomainClassifier": "estimators.matching",
    "HardBBSE": "estimators.confusion",
    "Estimate": "estimation.result",
    "FixedWeights": "training.fixed",
    "LabelShiftCallback": "training.callback",
    "PriorTracker": "streaming.tracker",
    "ShiftStatistics": "estimation.statistics",
    "check_label_shift": "diagnostics.shift_tests",
    "correct": "core.correction",
    "detect_shift": "diagnostics.shift_tests",
    "estimate": "estimation.arrays",
    "plot_confusion": "plots",
    "plot_mix": "plots",
    "plot_weights": "plots",
    "reweighted": "training.weighting",
    "solve_weights": "core.least_squares",
    "solve_weights_with_status": "core.least_squares",
    "unweighted": "training.weighting",
    "weighted_loss": "training.weighting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
