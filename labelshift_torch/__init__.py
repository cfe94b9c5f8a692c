"""Estimate and correct label shift in PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .calibration.correction import correct as correct
    from .core.audit import BadRowError as BadRowError
    from .decisions.metrics import Performance as Performance
    from .decisions.ranking import Threshold as Threshold
    from .engine.adapt import adapt as adapt
    from .engine.reweighter import Reweighter as Reweighter
    from .estimators.base import Estimator as Estimator
    from .estimators.base import Evidence as Evidence
    from .estimators.base import Fit as Fit
    from .estimators.base import Noise as Noise
    from .estimators.confusion import RLLS as RLLS
    from .estimators.matching import MMD as MMD
    from .estimators.matching import Adversarial as Adversarial
    from .estimators.matching import DomainClassifier as DomainClassifier
    from .estimators.maximum_likelihood import MLLS as MLLS
    from .estimators.maximum_likelihood import Auto as Auto
    from .integrations.lightning.callback import LabelShiftCallback as LabelShiftCallback
    from .integrations.lightning.fixed_weights import FixedWeights as FixedWeights
    from .integrations.transformers import TransformersCallback as TransformersCallback
    from .plots import plot_confusion as plot_confusion
    from .plots import plot_groups as plot_groups
    from .plots import plot_mix as plot_mix
    from .plots import plot_weights as plot_weights
    from .results.array_tests import check_label_shift as check_label_shift
    from .results.array_tests import detect_shift as detect_shift
    from .results.arrays import estimate as estimate
    from .results.estimate import Estimate as Estimate
    from .results.grouping import estimate_groups as estimate_groups
    from .results.statistics import ShiftStatistics as ShiftStatistics
    from .reweighting.by_hand import reweighted as reweighted
    from .reweighting.by_hand import unweighted as unweighted
    from .reweighting.by_hand import weighted_loss as weighted_loss
    from .solvers.least_squares import solve_weights as solve_weights
    from .solvers.least_squares import solve_weights_with_status as solve_weights_with_status
    from .streaming.tracker import PriorTracker as PriorTracker

__version__ = "0.2.0"

# Names load on first use, so that Lightning, matplotlib and even torch load only when needed.
_HOMES = {
    "Adversarial": "estimators.matching",
    "Auto": "estimators.maximum_likelihood",
    "BadRowError": "core.audit",
    "DomainClassifier": "estimators.matching",
    "Reweighter": "engine.reweighter",
    "TransformersCallback": "integrations.transformers",
    "Estimate": "results.estimate",
    "Estimator": "estimators.base",
    "Evidence": "estimators.base",
    "Fit": "estimators.base",
    "FixedWeights": "integrations.lightning.fixed_weights",
    "LabelShiftCallback": "integrations.lightning.callback",
    "MLLS": "estimators.maximum_likelihood",
    "MMD": "estimators.matching",
    "Noise": "estimators.base",
    "Performance": "decisions.metrics",
    "PriorTracker": "streaming.tracker",
    "RLLS": "estimators.confusion",
    "ShiftStatistics": "results.statistics",
    "Threshold": "decisions.ranking",
    "adapt": "engine.adapt",
    "check_label_shift": "results.array_tests",
    "correct": "calibration.correction",
    "detect_shift": "results.array_tests",
    "estimate": "results.arrays",
    "estimate_groups": "results.grouping",
    "plot_confusion": "plots",
    "plot_groups": "plots",
    "plot_mix": "plots",
    "plot_weights": "plots",
    "reweighted": "reweighting.by_hand",
    "solve_weights": "solvers.least_squares",
    "solve_weights_with_status": "solvers.least_squares",
    "unweighted": "reweighting.by_hand",
    "weighted_loss": "reweighting.by_hand",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
