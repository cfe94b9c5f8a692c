"""What an `Estimate` and a `ShiftStatistics` store, key by key, and how older versions are read."""

from ..core.storage import Format, Record, State


def _statistics_from_1(state: State) -> State:
    collected = state["collected"]
    if collected is not None:  # the last column counted masked rows
        collected = collected | {"counts": collected["counts"][:, :-1].double()}
    return state | {"collected": collected}


ESTIMATE_FORMAT = Format("Estimate", 1)
ESTIMATE = Record(
    *("method", "inputs", "source_prior", "num_target", "converged"),
    names="_names",
    counts="_counts",
    prior="_prior",
    prior_is_sampled="_prior_is_sampled",
)
FINDINGS = Record("spread", "noise_sources", "lookalikes", "confusion", "geometry")
POSTERIOR = Record("rows_mix", "population", "variance")
SHIFT_TEST = Record("p_value", "statistic", "distance", "num_source", "num_target")

STATISTICS_FORMAT = Format("ShiftStatistics", 2, {1: _statistics_from_1})
PLAN = Record("num_classes", "inputs", "soft", "hard", "rows", "top", "seed")
SUMS = Record("first", "second", "target")
