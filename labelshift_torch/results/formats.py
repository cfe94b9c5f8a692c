"""What an `Estimate` and a `ShiftStatistics` store, key by key, and how older versions are read."""

from ..alignment.explanation import verdict_of
from ..core.storage import Format, Record, State
from ..diagnostics.shift_tests import ShiftTest

CLASSES = Record("count", "names", "columns", "numbers", "features")


def classes_from_1(count: int, inputs: str, names: list[str] | None = None) -> State:
    features = inputs == "features"
    return {"count": count, "names": names, "columns": None, "numbers": None, "features": features}


def _estimate_from_1(state: State) -> State:
    findings = state["findings"] | {"counts": state["counts"], "prior": state["prior"]}
    findings |= {"implied_mix": None, "design_effects": (1.0, 1.0)}
    findings["outlook"] = None
    tests = (
        findings[key] and ShiftTest(**findings[key]) for key in ("shift_test", "label_shift_test")
    )
    findings |= {"verdict": verdict_of(*tests), "trust": 1.0, "alignment": None}
    findings |= {"num_labelled": 0, "labels_to_halve": None}
    classes = classes_from_1(len(state["counts"]), state["inputs"], state["names"])
    return state | {"findings": findings, "classes": classes, "groups": []}


def _statistics_from_1(state: State) -> State:
    collected, plan = state["collected"], state["plan"]
    if collected is not None:  # the last column counted masked rows
        collected = collected | {"counts": collected["counts"][:, :-1].double(), "moments": {}}
    classes = classes_from_1(plan["num_classes"], plan["inputs"])
    return state | {"collected": collected, "classes": classes}


ESTIMATE_FORMAT = Format("Estimate", 2, {1: _estimate_from_1})
ESTIMATE = Record("method", "inputs", "source_prior", "num_target", "converged", "prior_is_sampled")
FINDINGS = Record(
    "counts",
    "prior",
    "spread",
    "noise_sources",
    "lookalikes",
    "confusion",
    "geometry",
    "implied_mix",
    "design_effects",
    "verdict",
    "trust",
    "num_labelled",
    "labels_to_halve",
)
PERFORMANCE = Record("figures", "confusion")
POSTERIOR = Record("rows_mix", "population", "variance")
SHIFT_TEST = Record("p_value", "statistic", "distance", "num_source", "num_target")

STATISTICS_FORMAT = Format("ShiftStatistics", 2, {1: _statistics_from_1})
PLAN = Record("num_classes", "inputs", "soft", "hard", "rows", "top", "seed")
SUMS = Record("first", "second", "target")
