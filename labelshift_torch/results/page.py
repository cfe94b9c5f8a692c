"""The report of an estimate as one self-contained HTML page, with no script."""

from html import escape

from .headline import headline
from .report import answers, caption
from .summary import Summary, differing_classes, notable_groups
from .tables import Table, class_table, group_table, moved_most, performance_table, recall_table

OPEN_ROWS, MOST_ROWS = 20, 2000  # of a table: shown at once, and on a click
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
OTHERS = "#d5dbe0"
# Every rule is scoped, so that a notebook's own page keeps its style.
STYLE = """
.labelshift{font:15px/1.45 system-ui,sans-serif;color:#1c2733;background:#fff;max-width:62em;
 margin:auto;padding:1em 1.5em}
.labelshift h1{font-size:1.5em;margin:.3em 0 0}
.labelshift h2{font-size:1.1em;margin:1.5em 0 .4em}
.labelshift .note{color:#5a6672;font-size:.9em;margin:.2em 0}
.labelshift .headline{font-size:1.15em;background:#eef6fb;border-left:4px solid #0072b2;
 padding:.6em .9em}
.labelshift .unexplained{background:#fdf1e8;border-color:#d55e00}
.labelshift .scroll{overflow-x:auto}
.labelshift table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
.labelshift td,.labelshift th{padding:.25em .6em;text-align:right;white-space:nowrap;
 border-bottom:1px solid #e3e8ec}
.labelshift th{font-size:.85em;color:#5a6672}
.labelshift td:first-child,.labelshift th:first-child{text-align:left;unicode-bidi:plaintext}
.labelshift .bars{position:relative;height:16px;min-width:12em}
.labelshift .bars i{position:absolute;height:7px}
.labelshift summary{cursor:pointer;color:#0072b2;margin:.4em 0}
.labelshift dt{font-weight:600;margin-top:.5em}
.labelshift dd{margin:0;overflow-wrap:anywhere}
"""


def page(summary: Summary) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Label shift report</title></head><body>{fragment(summary)}</body></html>\n"
    )


def fragment(summary: Summary) -> str:
    """The page's content, which a notebook shows as it is."""
    parts = [
        f'<style>{STYLE}</style><div class="labelshift tex2jax_ignore mathjax_ignore">',
        f'<h1>Label shift report</h1><p class="note">{escape(caption(summary))}</p>',
        f'<p class="headline {summary.verdict}">{escape(headline(summary))}</p>',
        "<h2>Class mix</h2>",
        '<p class="note">Grey is the source, blue the target, and the line its interval.</p>',
        _classes(summary),
    ]
    if summary.performance:
        shown = moved_most(summary, OPEN_ROWS)
        parts += [
            "<h2>Expected performance on the target</h2>",
            _table(performance_table(summary)),
            _folded("Precision and recall of each class", _table(recall_table(summary, shown))),
        ]
    if summary.groups:
        parts += ["<h2>Groups</h2>", _groups(summary)]
    caveats = "".join(
        f"<dt>{escape(question)}</dt><dd>{escape(answer)}</dd>"
        for question, answer in answers(summary).items()
    )
    return "\n".join([*parts, f"<h2>How far to trust this</h2><dl>{caveats}</dl></div>"])


def _table(table: Table, pictures: list[str] | None = None) -> str:
    """Every cell is escaped here. `pictures` are markup, one for each row."""
    head, *body = table
    rows = ["".join(f"<th>{escape(cell)}</th>" for cell in head + [""] * bool(pictures))]
    for place, row in enumerate(body):
        picture = f'<td><div class="bars">{pictures[place]}</div></td>' if pictures else ""
        rows.append("".join(f"<td>{escape(cell)}</td>" for cell in row) + picture)
    return f'<div class="scroll"><table><tr>{"</tr><tr>".join(rows)}</tr></table></div>'


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _bar(start: float, end: float, top: int, colour: str, height: int = 7) -> str:
    place = f"left:{start:.2%};width:{end - start:.2%};top:{top}px;height:{height}px"
    return f'<i style="{place};background:{colour}"></i>'


def _classes(summary: Summary) -> str:
    count = len(summary.names)
    longest = max(max(row[0], row[3]) for row in summary.rows)

    def table(shown: list[int]) -> str:
        shares = ([share / longest for share in summary.rows[k][:4]] for k in shown)
        bars = [
            _bar(0, source, 0, "#b4bcc4")
            + _bar(0, target, 8, "#56b4e9")
            + _bar(low, high, 11, "#000", 1)
            for source, target, low, high in shares
        ]
        return _table(class_table(summary, shown), bars)

    if count <= OPEN_ROWS:
        return table(list(range(count)))
    every = sorted(moved_most(summary, MOST_ROWS))
    return (
        f'<p class="note">These {OPEN_ROWS} of {count:,} classes moved most.</p>'
        + table(moved_most(summary, OPEN_ROWS))
        + _folded(f"Show {len(every):,} classes", table(every))
    )


def _groups(summary: Summary) -> str:
    """Each group's mix as a stacked bar, of the classes that differ most between groups."""
    classes = differing_classes(summary.groups, len(COLOURS))
    legend = " ".join(
        f'<span style="color:{colour}">■</span> {escape(summary.names[k])}'
        for k, colour in zip(classes, COLOURS, strict=False)
    )

    def table(limit: int) -> str:
        groups, bars = notable_groups(summary.groups, limit), []
        for group in groups:
            ends = [0.0, *group.mix[classes].cumsum(0).tolist(), 1.0]
            parts = zip(ends, ends[1:], [*COLOURS[: len(classes)], OTHERS], strict=False)
            bars.append("".join(_bar(start, end, 1, colour, 14) for start, end, colour in parts))
        return _table(group_table(summary, groups), bars)

    count, shown = len(summary.groups), f'<p class="note">{legend}</p>' + table(2 * OPEN_ROWS)
    if count <= 2 * OPEN_ROWS:
        return shown
    note = f'<p class="note">These {2 * OPEN_ROWS} of {count:,} groups stand out most.</p>'
    return note + shown + _folded(f"Show {min(count, MOST_ROWS):,} groups", table(MOST_ROWS))
