"""An estimate as the JSON object that the command prints."""

import math
from dataclasses import asdict
from typing import Any

from ..diagnostics.shift_tests import ShiftTest
from ..results.estimate import Estimate
from .pair import FilePair

VERSION = 1  # keys may be added within a version
LEVEL = 0.9


def json_object(pair: FilePair, found: Estimate) -> dict[str, Any]:
    vectors = ("weights", "target_prior", "source_prior")
    return _finite(
        {
            "version": VERSION,
            "classes": pair.classes,
            **{key: getattr(found, key).tolist() for key in vectors},
            "intervals": {
                "level": LEVEL,
                "target_prior": _interval(found, "prior"),
                "weights": _interval(found, "weights"),
            },
            "verdict": found.verdict,
            "trust": found.trust,
            "shift_test": _test(found.shift_test),
            "label_shift_test": _test(found.label_shift_test),
            "unestimated": [pair.classes[index] for index in found.unestimated],
            "lookalikes": [[pair.classes[k] for k in group] for group in found.lookalikes],
            "score_columns": pair.target.reading.group.columns,
            **{k: getattr(found, k) for k in ("method", "converged", "num_source", "num_target")},
        }
    )


def _interval(found: Estimate, of: str) -> dict[str, list[float]]:
    low, high = found.interval(LEVEL, of)
    return {"low": low.tolist(), "high": high.tolist()}


def _test(test: ShiftTest | None) -> dict[str, Any] | None:
    return None if test is None else asdict(test) | {"rejects": test.rejects}


def _finite(value: Any) -> Any:
    """JSON has no infinity, so an unbounded number becomes null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
