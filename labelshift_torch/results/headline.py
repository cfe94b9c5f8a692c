"""The two sentences that open a report: what changed, and what to do about it."""

from .summary import Summary

LEAST_GAIN = 0.005  # in accuracy, that is worth a change to a deployed model
BLIND = 0.25  # the shares' summed variance at which their intervals span nearly all mixes
NOTABLE_LOSS = 0.1  # of a class's recall


def headline(summary: Summary) -> str:
    if summary.noise_sources[0] > BLIND and not (summary.num_labelled or summary.below_chance):
        return (
            "The scores say too little about the validation labels to measure the mix. Check that "
            "the labels line up with their rows, or add validation rows."
        )
    return f"{_what_changed(summary)}. {_what_to_do(summary)}."


def _percent(share: float) -> str:
    return f"{share:.0%}" if 0.095 < share < 0.985 else f"{share:.{1 if share > 0.0095 else 2}%}"


def _largest_move(summary: Summary) -> str:
    """Of the classes whose interval leaves out their source share, if there are any."""
    rows = summary.rows
    k = max(
        range(len(rows)),
        key=lambda k: (
            not rows[k][2] <= rows[k][0] <= rows[k][3],
            abs(rows[k][1] ** 0.5 - rows[k][0] ** 0.5),  # so that a rare class's rise counts
        ),
    )
    source, target = rows[k][:2]
    move = "rose" if target > source else "fell"
    return f"{summary.called(k)} {move} from {_percent(source)} to {_percent(target)}"


def _what_changed(summary: Summary) -> str:
    move = _largest_move(summary)
    sentence = {
        "no_shift": "The target shows no sign of a new class mix",
        "label_shift": f"The class mix changed: {move}",
        "input_shift": f"The inputs changed, and allowing for that, {move}",
        "unexplained": "The target changed in a way that no new class mix explains",
        "untested": f"By this estimate, which was not tested, {move}",
    }[summary.verdict]
    odd = sum(group.is_odd for group in summary.groups)
    moved = sum(group.verdict == "label_shift" for group in summary.groups)
    count = len(summary.groups)
    if odd:
        return f"{sentence}; more than the mix changed in {odd:,} of {count:,} groups"
    if moved and summary.verdict == "no_shift":
        return f"{sentence} as a whole, but {moved:,} of {count:,} groups do"
    return sentence


def _what_to_do(summary: Summary) -> str:
    if summary.below_chance:
        return "First check that the columns are in the labels' order"
    if summary.verdict == "unexplained" and not summary.num_labelled:
        return "Label some random target rows before you rely on these figures"
    if not summary.performance:
        return "To see what correcting would gain, estimate with rows of class scores kept"
    before, after = summary.performance
    gain = after.accuracy - before.accuracy
    known = summary.verdict != "input_shift" or summary.num_labelled  # else the level is too high
    if gain < LEAST_GAIN:
        level = f", and accuracy should be about {before.accuracy:.1%}" if known else ""
        return f"Keep the predictions as they are: correcting is unlikely to help{level}"
    level = f", from {before.accuracy:.1%} to {after.accuracy:.1%}" if known else ""
    advice = f"Correct the predictions: accuracy should rise by {100 * gain:.1f} points{level}"
    if not known:
        return f"{advice}, but confirm that on some labelled target rows"
    lost = before.recall - after.recall
    if lost.max() < NOTABLE_LOSS:
        return advice
    # The rows that are lost matter, not a class that has all but vanished.
    shares = lost.new_tensor([row[1] for row in summary.rows])
    k = int((lost * shares).where(lost >= NOTABLE_LOSS, -1).argmax())
    recalls = (_percent(float(performance.recall[k])) for performance in summary.performance)
    return f"{advice}, though the recall of {summary.called(k)} falls from {' to '.join(recalls)}"
