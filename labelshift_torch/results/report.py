"""The printed report of an estimate."""

import textwrap

from ..diagnostics.shift_tests import ShiftTest
from .headline import headline
from .summary import Summary, notable_groups
from .tables import Table, class_table, group_table, moved_most, performance_table

MOST_CLASSES, SHOWN_ROWS, MOST_NAMES, LINE_WIDTH = 100, 30, 8, 100
UNTESTED = "Not tested: this needs rows of class scores (keep_rows=True)."
UNSEEN = "A change in p(y|x) alone cannot be seen without target labels."
CAUSES = (
    "the inputs changed too, a new class appeared, or one side holds scores of rows that the "
    "model was trained on."
)


def render(summary: Summary) -> str:
    count, questions = len(summary.names), answers(summary)
    shown = moved_most(summary, count if count <= MOST_CLASSES else SHOWN_ROWS)
    parts = [textwrap.fill(headline(summary), LINE_WIDTH), caption(summary)]
    parts.append(_laid_out(class_table(summary, shown), count, "classes that moved less"))
    if summary.performance:
        parts.append(_laid_out(performance_table(summary)))
    if summary.groups:
        table = group_table(summary, notable_groups(summary.groups, SHOWN_ROWS))
        parts.append(_laid_out(table, len(summary.groups), "groups that stand out less"))
    indent = max(map(len, questions)) + 2
    lines = (
        textwrap.fill(question.ljust(indent) + answer, LINE_WIDTH, subsequent_indent=" " * indent)
        for question, answer in questions.items()
    )
    return "\n\n".join([*parts, "\n".join(lines)])


def caption(summary: Summary) -> str:
    return (
        f"Label shift by {summary.method}, from {summary.num_source:,} validation rows and "
        f"{summary.num_target:,} target rows"
    )


def answers(summary: Summary) -> dict[str, str]:
    """The caveats, by the question that each answers."""
    names = summary.names
    answers = {
        "Did anything shift?": _shifted(summary),
        "Does label shift explain it?": _explained(summary),
        "Classes that look alike:": _lookalikes(summary, names),
        "What would help most?": _advice(summary),
    }
    if summary.trained_unevenly:
        answers["The training mix:"] = (
            "Validation is balanced, but the model acts as if trained on an uneven mix. correct "
            "and safe_weights allow for that. The weights above do not; pass train_prior."
        )
    if summary.unestimated:
        answers["Not estimated:"] = (
            f"{_listing(summary.unestimated, names)}, for want of validation rows. Their weight is "
            "1, and any target rows of theirs are counted in other classes."
        )
    if summary.below_chance:
        answers["Check the labels:"] = (
            "The classifier does worse than chance on them. Are the columns in the labels' order?"
        )
    if not summary.converged:
        answers["Not converged:"] = (
            "The fit stopped short of its tolerance. Check it with another method."
        )
    return answers


def _laid_out(table: Table, rows: int = 0, others: str = "") -> str:
    """`table` may show only some of the `rows`."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    ]
    if rows >= len(table):
        lines.append(f"... and {rows - len(table) + 1:,} {others}")
    return "\n".join(lines)


def _p(test: ShiftTest) -> str:
    return "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"


def _shifted(summary: Summary) -> str:
    test = summary.shift_test
    if test is None:
        return UNTESTED
    if test.rejects:
        return f"Yes ({_p(test)})."
    return f"No sign of it ({_p(test)})."


def _explained(summary: Summary) -> str:
    test = summary.label_shift_test
    if test is None:
        return UNTESTED
    labelled = f"the {summary.num_labelled:,} target labels"
    if not test.rejects:
        if summary.verdict == "unexplained":
            return f"No: the outputs fit ({_p(test)}), but {labelled} give another mix."
        unseen = "" if summary.num_labelled else f" {UNSEEN}"
        return f"It can ({_p(test)}).{unseen}"
    if summary.num_labelled:
        remedy = f"The correction and the intervals rest on {labelled}."
    elif summary.verdict == "input_shift":
        remedy = (
            "The correction, the safe weights and the intervals allow for it, as far as the scores "
            "show it. If the model now takes one class for another, only target labels show that."
        )
    elif summary.trust < 1:
        remedy = (
            f"Nothing fits well, so the correction and the safe weights keep {summary.trust:.0%} "
            "of their strength, and the intervals are wider."
        )
    else:
        remedy = "Nothing here allows for it. Do not rely on these weights."
    if summary.method != "auto":
        remedy += f" The shares and weights above are still those of {summary.method}."
    answer = "Not alone" if summary.verdict == "input_shift" else "No"
    return f"{answer} ({_p(test)}): {CAUSES} {remedy}"


def _listing(classes: list[int], names: list[str]) -> str:
    rest = f" and {len(classes) - MOST_NAMES:,} more" if len(classes) > MOST_NAMES else ""
    return ", ".join(names[k] for k in classes[:MOST_NAMES]) + rest


def _lookalikes(summary: Summary, names: list[str]) -> str:
    if not summary.lookalikes:
        return "None."
    groups = "; ".join(_listing(group, names) for group in summary.lookalikes[:MOST_NAMES])
    more = len(summary.lookalikes) - MOST_NAMES
    groups += f"; {more:,} more groups" if more > 0 else ""
    return f"{groups}. Their shares cannot be told apart; trust only each group's total."


def _advice(summary: Summary) -> str:
    count, labels = summary.labels_to_halve, ""
    if count is not None:
        rounded = round(count, 2 - len(str(count)))
        labels = f"Labels of about {rounded:,} random target rows in all would halve the intervals."
    if summary.verdict in ("input_shift", "unexplained") or summary.num_labelled:
        return labels or "More target rows, and labels for a random few of them."
    return f"{_more_rows(summary)} {labels}".strip()


def _more_rows(summary: Summary) -> str:
    validation, target = summary.noise_sources
    if validation + target <= 0:
        return "Validation rows of the other classes."
    side, part = ("validation", validation) if validation > target else ("target", target)
    return f"More {side} rows: they cause {part / (validation + target):.0%} of the variance."
