"""The one table of method names."""

from .base import Estimator
from .confusion import BBSE, KL, RLLS, HardBBSE
from .matching import MMD, Adversarial, DomainClassifier
from .maximum_likelihood import MLLS, Auto

_KINDS: tuple[type[Estimator], ...] = (
    BBSE,
    HardBBSE,
    RLLS,
    KL,
    MLLS,
    Auto,
    MMD,
    Adversarial,
    DomainClassifier,
)
METHODS = {kind.name: kind for kind in _KINDS}


def as_estimator(method: str | Estimator) -> Estimator:
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    if not isinstance(method, str | type) and isinstance(method, Estimator):
        return method
    raise ValueError(
        f"method must be one of {', '.join(map(repr, METHODS))}, or an estimator object; "
        f"got {method!r}"
    )
