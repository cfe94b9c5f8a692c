"""Means and spreads over seeds, from the tidy table of trials."""

import pandas as pd

COLUMNS = [
    "seed", "source", "source_value", "target", "target_value", "correction", "estimator",
    "accuracy", "accuracy_seen", "mix_error", "seconds", "change",
]  # fmt: skip
SHIFT_NAMES = {
    "tweak-one": "ρ={:g}",
    "dirichlet": "α={:g}",
    "knock-out": "lose {:g}",
    "long-tail": "{:g}:1",
}
MEASURES = {
    "accuracy": "Accuracy on held-out target rows",
    "accuracy_seen": "Accuracy on the target rows that the estimate saw",
    "mix_error": "Total variation of the estimated mix",
}


def labelled(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a readable name for each row's `method` and `shift`."""
    methods = table["correction"] + (" (" + table["estimator"].astype("string") + ")").fillna("")
    sides = table[["source", "source_value", "target", "target_value"]].itertuples(index=False)
    changes = [f", {name}" * (name != "none") for name in table["change"]]
    names = [_shift_name(*side) + change for side, change in zip(sides, changes, strict=True)]
    return table.assign(method=methods, shift=names)


def summarise(table: pd.DataFrame) -> str:
    """A Markdown table for each measure: mean ± standard deviation over seeds."""
    table, sections = labelled(table), []
    for measure, title in MEASURES.items():
        rows = table.dropna(subset=measure)
        if rows.empty:
            continue
        cells = rows.groupby(["method", "shift"], sort=False)[measure].apply(_spread).to_dict()
        shifts = list(rows["shift"].unique())
        lines = [["", *shifts]]
        lines += [
            [name, *(cells.get((name, shift), "") for shift in shifts)]
            for name in rows["method"].unique()
        ]
        seeds = rows["seed"].nunique()
        note = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
        sections.append(f"{title} ({note})\n\n{_markdown(lines)}")
    return "\n".join(sections)


def _shift_name(source: str, source_value: float, target: str, target_value: float) -> str:
    def name(kind: str, value: float) -> str:
        if kind not in SHIFT_NAMES:
            return "no shift" if kind == "none" else kind
        return SHIFT_NAMES[kind].format(value)

    return ("" if source == "none" else f"{name(source, source_value)} → ") + name(
        target, target_value
    )


def _spread(values: pd.Series) -> str:
    return f"{values.mean():.3f}" + (f" ± {values.std():.3f}" if len(values) > 1 else "")


def _markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
