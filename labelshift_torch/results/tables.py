"""The report's tables as rows of text, for the terminal and the page alike."""

from typing import TypeAlias

from ..decisions.metrics import OVERALL, TITLES, Performance
from .summary import GroupSummary, Summary, differing_classes

Table: TypeAlias = list[list[str]]  # the first row is the header

FINE_CLASSES = 100  # past this, shares get more decimals
GROUP_COLUMNS = 3
VERDICTS = {"no_shift": "no shift", "label_shift": "label shift", "input_shift": "inputs changed"}


def moved_most(summary: Summary, limit: int) -> list[int]:
    """All classes in their order or, if there are more than `limit`, those that moved most."""
    rows, classes = summary.rows, list(range(len(summary.rows)))
    if len(classes) <= limit:
        return classes
    return sorted(classes, key=lambda k: -abs(rows[k][1] - rows[k][0]))[:limit]


def _span(summary: Summary) -> str:
    return f"{summary.level * 100:g}% interval"


def class_table(summary: Summary, shown: list[int]) -> Table:
    share, span = ".3%" if len(summary.names) > FINE_CLASSES else ".1%", _span(summary)
    table = [["class", "source", "target", span, "weight", span]]
    for k in shown:
        source, target, low, high, weight, least, most = summary.rows[k]
        shares = [f"{source:{share}}", f"{target:{share}}", f"{low:{share}} to {high:{share}}"]
        table.append([summary.names[k], *shares, f"{weight:.2f}", f"{least:.2f} to {most:.2f}"])
    return table


def _with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def _figures(performance: Performance, name: str, level: float, shown: list[int]) -> list[str]:
    """One figure, or one for each of the classes `shown`."""
    low, high = performance.interval(name, level)
    if name in OVERALL:
        return [_with_interval(getattr(performance, name), float(low), float(high))]
    columns = (part[shown].tolist() for part in (getattr(performance, name), low, high))
    return [_with_interval(*row) for row in zip(*columns, strict=True)]


def performance_table(summary: Summary) -> Table:
    """The overall figures and, of two classes, the precision and recall of the second."""
    titles = dict(zip(OVERALL[:3], TITLES, strict=False))
    if len(summary.names) == 2:
        titles |= {name: f"{name} of {summary.names[1]}" for name in ("precision", "recall")}
        titles |= dict(zip(OVERALL[3:], TITLES[3:], strict=True))
    table = [[f"expected ({_span(summary)})", "as it is", "corrected"]]
    for name, title in titles.items():
        table.append(
            [title, *(_figures(p, name, summary.level, [1])[0] for p in summary.performance)]
        )
    return table


def recall_table(summary: Summary, shown: list[int]) -> Table:
    columns = [
        _figures(performance, name, summary.level, shown)
        for name in ("precision", "recall")
        for performance in summary.performance
    ]
    rows = zip([summary.names[k] for k in shown], *columns, strict=True)
    return [["class", "precision", "corrected", "recall", "corrected"], *map(list, rows)]


def group_table(summary: Summary, groups: list[GroupSummary]) -> Table:
    """The shares of the classes that differ most between groups."""
    classes = [1] if len(summary.names) == 2 else differing_classes(summary.groups, GROUP_COLUMNS)
    table = [["group", "rows", "verdict", *(summary.names[k] for k in classes)]]
    for group in groups:
        columns = (part[classes].tolist() for part in (group.mix, group.low, group.high))
        shares = [_with_interval(*row) for row in zip(*columns, strict=True)]
        verdict = VERDICTS.get(group.verdict, group.verdict)
        table.append([group.name, f"{group.rows:,}", verdict, *shares])
    return table
