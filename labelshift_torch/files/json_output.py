"""An estimate as the JSON object that the command prints."""

import math
from dataclasses import asdict
from typing import Any

from torch import Tensor

from ..decisions.metrics import OVERALL, Performance
from ..diagnostics.shift_tests import ShiftTest
from ..results.estimate import Estimate
from ..results.headline import headline
from ..results.summary import Summary
from .pair import FilePair

VERSION = 1  # keys may be added within a version
LEVEL = 0.9
MOST_CONFUSED = 100  # classes, past which the confusion matrix would swamp the rest


def json_object(pair: FilePair, found: Estimate) -> dict[str, Any]:
    groups = zip(found.groups.names, found.groups.values(), strict=True)
    return _finite(
        {
            "version": VERSION,
            "headline": headline(Summary.of(found, LEVEL)),
            "classes": pair.classes,
            "source_prior": found.source_prior.tolist(),
            **_mix(found),
            "performance": {
                "as_is": _performance(found.performance()),
                "corrected": _performance(found.performance(corrected=True)),
            },
            "groups": [{"group": name, **_mix(group)} for name, group in groups],
            "unestimated": [pair.classes[index] for index in found.unestimated],
            "lookalikes": [[pair.classes[k] for k in group] for group in found.lookalikes],
            "score_columns": pair.target.reading.group.columns,
            **{k: getattr(found, k) for k in ("method", "converged", "num_source")},
        }
    )


def _mix(found: Estimate) -> dict[str, Any]:
    """What the whole target and each group have alike."""
    return {
        "weights": found.weights.tolist(),
        "target_prior": found.target_prior.tolist(),
        "intervals": {
            "level": LEVEL,
            "target_prior": _interval(*found.interval(LEVEL, "prior")),
            "weights": _interval(*found.interval(LEVEL, "weights")),
        },
        "verdict": found.verdict,
        "trust": found.trust,
        "shift_test": _test(found.shift_test),
        "label_shift_test": _test(found.label_shift_test),
        "num_target": found.num_target,
    }


def _performance(expected: Performance) -> dict[str, Any]:
    overall = {name: value for name in OVERALL if (value := getattr(expected, name)) is not None}
    figures = overall | {name: getattr(expected, name).tolist() for name in ("precision", "recall")}
    confusion = expected.confusion if len(expected.recall) <= MOST_CONFUSED else None
    return figures | {
        "intervals": {name: _interval(*expected.interval(name, LEVEL)) for name in figures},
        "confusion": None if confusion is None else confusion.tolist(),
    }


def _interval(low: Tensor, high: Tensor) -> dict[str, Any]:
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
