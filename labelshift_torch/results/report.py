"""The printed report of an estimate."""

import textwrap
from dataclasses import dataclass

from ..diagnostics.shift_tests import ShiftTest

MOST_CLASSES, MOST_NAMES, NAME_WIDTH, LINE_WIDTH = 100, 8, 40, 100
LEAST_GAIN = 0.005
UNTESTED = "Not tested: this needs rows of class scores (keep_rows=True)."
UNSEEN = "A change in p(y|x) alone cannot be seen without target labels."
CAUSES = (
    "the inputs changed too, a new class appeared, or one side holds scores of rows that the "
    "model was trained on."
)


@dataclass(frozen=True)
class Summary:
    method: str
    names: list[str]
    rows: list[list[float]]  # source, target, its low and high, weight, its low and high
    level: float
    num_source: int
    num_target: int
    converged: bool
    below_chance: bool
    unestimated: list[int]
    lookalikes: list[list[int]]
    noise_sources: tuple[float, float]  # from validation rows, from target rows
    correction_gain: float | None  # in accuracy
    trained_unevenly: bool  # as the model's outputs show, while validation is balanced
    shift_test: ShiftTest | None
    label_shift_test: ShiftTest | None
    verdict: str
    trust: float
    num_labelled: int  # target rows
    labels_to_halve: int | None


def render(summary: Summary) -> str:
    names = [_printable(name) for name in summary.names]
    answers = {
        "Did anything shift?": _shifted(summary),
        "Does label shift explain it?": _explained(summary),
        "Classes that look alike:": _lookalikes(summary, names),
        "What would help most?": _advice(summary),
    }
    if summary.correction_gain is not None:
        answers["Would correcting help?"] = _worth_correcting(summary.correction_gain)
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
    indent = max(map(len, answers)) + 2
    return "\n".join(
        [
            f"Label shift by {summary.method}, from {summary.num_source:,} validation rows and "
            f"{summary.num_target:,} target rows",
            "",
            *_table(summary, names),
            "",
            *(
                textwrap.fill(
                    question.ljust(indent) + answer, LINE_WIDTH, subsequent_indent=" " * indent
                )
                for question, answer in answers.items()
            ),
        ]
    )


def _printable(name: str) -> str:
    """Control characters in a name must not reach the terminal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    return text if len(text) <= NAME_WIDTH else text[: NAME_WIDTH - 3] + "..."


def _table(summary: Summary, names: list[str]) -> list[str]:
    rows, shown = summary.rows, list(range(len(names)))
    if len(shown) > MOST_CLASSES:
        shown = sorted(shown, key=lambda k: -abs(rows[k][1] - rows[k][0]))[:30]
    share, span = (
        ".3%" if len(names) > MOST_CLASSES else ".1%",
        f"{summary.level * 100:g}% interval",
    )
    cells = [["class", "source", "target", span, "weight", span]]
    for k in shown:
        source, target, low, high, weight, least, most = rows[k]
        shares = [f"{source:{share}}", f"{target:{share}}", f"{low:{share}} to {high:{share}}"]
        cells.append([names[k], *shares, f"{weight:.2f}", f"{least:.2f} to {most:.2f}"])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
    if len(shown) < len(names):
        lines.append(f"... and {len(names) - len(shown):,} classes that moved less")
    return lines


def _p(test: ShiftTest) -> str:
    return "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.3f}"


def _shifted(summary: Summary) -> str:
    test = summary.shift_test
    if test is None:
        return UNTESTED
    if test.rejects:
        return f"Yes ({_p(test)})."
    if summary.correction_gain is None:  # as saved by the first release
        return f"No sign of it ({_p(test)}), so correcting is unlikely to help."
    return f"No sign of it ({_p(test)})."


def _worth_correcting(gain: float) -> str:
    if gain < LEAST_GAIN:
        return f"Little: it should gain under {100 * LEAST_GAIN:g} points of accuracy."
    return f"Yes: it should gain about {100 * gain:.1f} points of accuracy."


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
        remedy = "The correction, the safe weights and the intervals allow for it."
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
