"""What a `PriorTracker` stores, key by key, and how older versions are read."""

from ..core.storage import Format, Record, State
from ..results.formats import classes_from_1


def _tracker_from_1(state: State) -> State:
    classes = classes_from_1(len(state["_source_prior"]), state["inputs"])
    return state | {"classes": classes, "alignment": None}


TRACKER_FORMAT = Format("PriorTracker", 2, {1: _tracker_from_1})
TRACKER = Record("mode", "inputs", "unestimated", "_source_prior", "_two_columns")
READER = Record("inputs", "top", "known", anchor="offset")
AUDIT = Record("inputs", "rows", "marks")
ALARM = Record(
    *("level", "expected", "unknown", "slack", "memories", "stakes", "recent", "sets", "wealth"),
    *("raised_at", "rows"),
    price="log_normaliser",
)
_MOMENTS = ("class_means", "start", "memory", "kept")
FILTERS = {
    "adaptive": Record(
        *("mixes", "velocities", "variances", "scatter", "centre", "line", "rows"),
        trust="mode_probabilities",
        home="initial_mix",
    ),
    "window": Record(*_MOMENTS, "rows"),
    "decay": Record(*_MOMENTS),
    "sgd": Record(*_MOMENTS, curvature="lipschitz"),
}
