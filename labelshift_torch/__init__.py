"""Estimate and correct label shift in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .calibration.correction import correct as correct
    from .core.audit import BadRowError as BadRowError
    from .estimators.confusion import RLLS as RLLS
    from .estimators.matching import MMD as MMD
    from .estimators.matching import Adversarial as Adversarial
    from .estimators.matching import DomainClassifier as DomainClassifier
    from .estimators.maximum_likelihood import MLLS as MLLS
    from .estimators.maximum_likelihood import Auto as Auto
    from .plots import plot_confusion as plot_confusion
    from .plots import plot_mix as plot_mix
    from .plots import plot_weights as plot_weights
    from .results.array_tests import check_label_shift as check_label_shift
    from .results.array_tests import detect_shift as detect_shift
    from .results.arrays import estimate as estimate
    from .results.estimate import Estimate as Estimate
    from .results.statistics import ShiftStatistics as ShiftStatistics
    from .solvers.least_squares import solve_weights as solve_weights
    from .solvers.least_squares import solve_weights_with_status as solve_weights_with_status
    from .streaming.tracker import PriorTracker as PriorTracker
    from .training.callback import LabelShiftCallback as LabelShiftCallback
    from .training.fixed import FixedWeights as FixedWeights
    from .training.weighting import reweighted as reweighted
    from .training.weighting import unweighted as unweighted
    from .training.weighting import weighted_loss as weighted_loss

__version__ = "0.1.0"

# Names load on first use, so that Lightning, matplotlib and even torch load only when needed.
_HOMES = {
    "Adversarial": "estimators.matching",
    "Auto": "estimators.maximum_likelihood",
    "BadRowError": "core.audit",
    "DomainClassifier": "estimators.matching",
    "Estimate": "results.estimate",
    "FixedWeights": "training.fixed",
    "LabelShiftCallback": "training.callback",
    "MLLS": "estimators.maximum_likelihood",
    "MMD": "estimators.matching",
    "PriorTracker": "streaming.tracker",
    "RLLS": "estimators.confusion",
    "ShiftStatistics": "results.statistics",
    "check_label_shift": "results.array_tests",
    "correct": "calibration.correction",
    "detect_shift": "results.array_tests",
    "estimate": "results.arrays",
    "plot_confusion": "plots",
    "plot_mix": "plots",
    "plot_weights": "plots",
    "reweighted": "training.weighting",
    "solve_weights": "solvers.least_squares",
    "solve_weights_with_status": "solvers.least_squares",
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
