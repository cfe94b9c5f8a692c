"""The one table of method names."""

from .base import Estimator
from .confusion import BBSE, HardBBSE

METHODS: dict[str, type[Estimator]] = {kind.name: kind for kind in (BBSE, HardBBSE)}
METHODS["auto"] = BBSE


def as_estimator(method: str | Estimator) -> Estimator:
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]()
    if isinstance(method, Estimator) and not isinstance(method, type):
        return method
    raise ValueError(
        f"method must be one of {', '.join(map(repr, METHODS))}, or an estimator object; "
        f"got {method!r}"
    )
