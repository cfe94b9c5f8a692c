"""Plots of an estimate. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .core.classes import ClassNames, listed_names
from .core.inputs import as_prior, as_tensor
from .core.storage import atomic_path
from .results.summary import differing_classes, group_summaries

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from .results.estimate import Estimate

MOST_TICKS = 30  # more class names than this cannot be read along an axis
MOST_LINES = 10  # the colour cycle's length
GROUP_CLASSES = 5
MOST_CELLS = 125  # a side of the confusion image; finer cells vanish between pixels
LONGEST_NAME = 24
SOURCE_COLOUR, TARGET_COLOUR = "#a6a6a6", "#0072b2"
CAUTIONS = {
    "input_shift": "The inputs changed too; the intervals allow for that",
    "unexplained": "Label shift does not explain this target",
}


def plot_mix(
    estimate: Estimate, true_prior: Any = None, ax: Axes | None = None, level: float | None = 0.9
) -> Axes:
    """Draw the source mix and the estimated target mix, with `level` intervals unless None.

    Above 30 classes the bars give way to a curve over the classes, ranked by estimated share.
    Where more than the mix has changed, a caption says so; unexplained shares are hatched.

    Args:
        estimate: what to draw.
        true_prior: [K] the true target mix, if it is known.
        ax: the axes to draw on; by default those of a new pyplot figure.
        level: of the intervals.

    Returns:
        The axes.

    Raises:
        ValueError: `true_prior` is not a mix of the estimate's classes.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> ls.plot_mix(ls.estimate(val, [0, 1] * 50, val[:75])).get_xlabel()
    'class'
    """
    ax = _axes(ax)
    source, target = _array(estimate.source_prior), _array(estimate.target_prior)
    count = len(target)
    names = _names(estimate.class_names, count)
    few = count <= MOST_TICKS
    order = np.arange(count) if few else np.argsort(-target, kind="stable")
    x = np.arange(count) + (0.2 if few else 1)
    label = f"target, estimated by {estimate.method}"
    if few:
        ax.bar(x - 0.4, source, 0.4, color=SOURCE_COLOUR, label="source")
        is_guess = estimate.verdict == "unexplained" and not estimate.findings.num_labelled
        hatch = "//" if is_guess else None
        ax.bar(x, target, 0.4, color=TARGET_COLOUR, label=label, hatch=hatch, edgecolor="white")
        _name_ticks(ax.xaxis, names, slant=True)
        ax.set_xlabel("class")
    else:
        ax.plot(x, source[order], ".", color=SOURCE_COLOUR, markersize=3, label="source")
        ax.plot(x, target[order], color=TARGET_COLOUR, label=label, zorder=4)
        ax.set_xscale("log")  # gives the few large classes room beside the many small ones
        ax.xaxis.set_major_formatter("{x:.0f}")
        largest = ", ".join(names[k] for k in order[:3])
        ax.set_xlabel(f"rank by estimated share (largest: {largest})")
    if level is not None:
        low, high = (_array(bound)[order] for bound in estimate.interval(level))
        label = f"{level * 100:g}% interval"
        if few:
            ax.vlines(x, low, high, color="black", linewidth=1.2, label=label)
        else:
            ax.fill_between(x, low, high, color=TARGET_COLOUR, alpha=0.25, linewidth=0, label=label)
    if true_prior is not None:
        given = as_prior(true_prior, "true_prior", estimate.classes, torch.device("cpu"))
        truth, size = _array(given)[order], 5 if few else 1.5
        ax.plot(x, truth, "D", color="#d55e00", markersize=size, label="target, true", zorder=3)
    if estimate.verdict in CAUTIONS:
        ax.set_title(CAUTIONS[estimate.verdict], fontsize="small", loc="right", color="#d55e00")
    ax.set_ylabel("share of rows")
    ax.set_ylim(0, 1.2 * ax.get_ylim()[1])  # room for the legend
    ax.legend(fontsize="small", loc="upper center", ncols=2)
    return ax


def plot_weights(
    history: Any, class_names: ClassNames | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each class's weight over the validation runs, from `history` [runs, K].

    Above 10 classes, the 10 that end farthest from 1 get lines and a band spans the others.

    Args:
        history: [runs, K], such as the callback's `history`.
        class_names: [K] names, or a mapping such as `id2label`.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `history` has another shape, or there are not K names.

    >>> ls.plot_weights([[1.0, 1.0], [1.5, 0.5]], ["cat", "dog"]).get_ylabel()
    'class weight'
    """
    if isinstance(history, Sequence) and len(history):
        history = torch.stack([as_tensor(row, "history").cpu() for row in history])
    weights = _array(history)
    if weights.ndim != 2 or not weights.size:
        raise ValueError(f"history must have shape [runs, classes], but has {list(weights.shape)}")
    runs, count = weights.shape
    names = _names(class_names, count)
    ax = _axes(ax)
    x = np.arange(runs)
    order = np.argsort(-np.abs(weights[-1] - 1), kind="stable")
    shown, others = np.sort(order[:MOST_LINES]), order[MOST_LINES:]
    handles: list[Any] = [ax.plot(x, weights[:, k], marker=".")[0] for k in shown]
    labels = [names[k] for k in shown]
    if len(others):
        low, high = weights[:, others].min(1), weights[:, others].max(1)
        handles.append(ax.fill_between(x, low, high, color=SOURCE_COLOUR, alpha=0.4))
        labels.append(f"other {len(others)}")
    ax.axhline(1, color="black", linewidth=0.8, linestyle=":")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="validation run", ylabel="class weight")
    side_legend(ax, handles, labels)
    return ax


def plot_groups(estimate: Estimate, ax: Axes | None = None, level: float = 0.9) -> Axes:
    """Draw each group's share of the five classes that differ most, with `level` intervals.

    Dates are joined by lines, in their order. A shaded group is one that label shift does not fit.

    Args:
        estimate: one that was made with `groups=`.
        ax: the axes to draw on; by default those of a new pyplot figure.
        level: of the intervals.

    Returns:
        The axes.

    Raises:
        ValueError: the estimate has no groups.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> found = ls.estimate(val, [0, 1] * 50, val, groups=["2024-02"] * 50 + ["2024-01"] * 50)
    >>> [tick.get_text() for tick in ls.plot_groups(found).get_xticklabels()]
    ['2024-01', '2024-02']
    """
    if not estimate.groups:
        raise ValueError("this estimate has no groups; pass groups= to estimate")
    ax, groups = _axes(ax), group_summaries(estimate, level)
    classes, x = differing_classes(groups, GROUP_CLASSES), np.arange(len(groups))
    mix, low, high = (
        np.stack([_array(getattr(group, part)) for group in groups])
        for part in ("mix", "low", "high")
    )
    dates, few, handles = estimate.groups.are_dates, len(groups) <= MOST_TICKS, []
    for place, k in enumerate(classes):
        at = x if dates else x + 0.6 * ((place + 0.5) / len(classes) - 0.5)
        handles += ax.plot(at, mix[:, k], ".-" if dates else "o", markersize=5 if few else 2)
        draw = ax.fill_between if dates else ax.vlines
        draw(at, low[:, k], high[:, k], color=handles[-1].get_color(), alpha=0.3)
    odd = [ax.axvspan(k - 0.5, k + 0.5, color="0.9", zorder=0) for k in x if groups[k].is_odd]
    ticks = x[:: math.ceil(len(groups) / MOST_TICKS)]
    _name_ticks(ax.xaxis, [plain_text(groups[k].name) for k in ticks], slant=True, places=ticks)
    ax.set(ylabel="share of rows", ylim=(0, None))
    names = [plain_text(estimate.class_names[k]) for k in classes]
    side_legend(ax, handles + odd[:1], names + ["not only label shift"] * bool(odd))
    return ax


def plot_confusion(estimate: Estimate, ax: Axes | None = None) -> Axes:
    """Draw p(predicted class | true class) on the validation rows.

    Above 125 classes, a cell shows the largest entry of a block, so that one confused pair shows.

    Args:
        estimate: what to draw.
        ax: the axes to draw on; by default those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: the estimate's `confusion` is None.

    >>> val = [[2.0, -2.0], [-2.0, 2.0]] * 50
    >>> ls.plot_confusion(ls.estimate(val, [0, 1] * 50, val)).get_ylabel()
    'true class'
    """
    if estimate.confusion is None:
        raise ValueError(
            f"this {estimate.method} estimate keeps no confusion matrix; use method='bbse'"
        )
    ax = _axes(ax)
    joint = as_tensor(estimate.confusion, "confusion")
    count = len(joint)
    conditional = (joint / joint.sum(0)).nan_to_num().T  # a class with no rows stays blank
    block = math.ceil(count / MOST_CELLS)
    cells = _array(torch.nn.functional.max_pool2d(conditional[None], block, ceil_mode=True)[0])
    edge = len(cells) * block - 0.5
    image = ax.imshow(
        cells, cmap="Blues", vmin=0, interpolation="nearest", extent=(-0.5, edge, edge, -0.5)
    )
    label = "p(predicted | true)" + (f", largest of {block} × {block}" if block > 1 else "")
    ax.figure.colorbar(image, ax=ax, label=label)
    if count <= MOST_TICKS:
        names = _names(estimate.class_names, count)
        _name_ticks(ax.xaxis, names, slant=True)
        _name_ticks(ax.yaxis, names, slant=False)
    ax.set(xlabel="predicted class", ylabel="true class")
    return ax


def new_figure(width: float = 7.0, height: float = 4.0) -> Figure:
    """A figure that pyplot does not know of, so it needs no display and no closing."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write the figure atomically, in the format of the path's ending."""
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=110)


def side_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """A legend beside the axes. Explicit labels keep names that start with an underscore."""
    ax.legend(handles, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def plain_text(name: object) -> str:
    """A user's text on one short line, escaped so that matplotlib reads no maths into it."""
    text = " ".join(str(name).split())
    if len(text) > LONGEST_NAME:
        text = text[: LONGEST_NAME - 1] + "…"
    return text.replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'plots need matplotlib: pip install "labelshift-torch[plots]"', name=error.name
        ) from None
    return pyplot.subplots(layout="constrained")[1]


def _array(values: Any) -> np.ndarray:
    return as_tensor(values, "values").cpu().double().numpy()


def _names(class_names: ClassNames | None, count: int) -> list[str]:
    names = listed_names(range(count) if class_names is None else class_names)
    if len(names) != count:
        raise ValueError(f"class_names has {len(names)} names for {count} classes")
    return [plain_text(name) for name in names]


def _name_ticks(axis: Any, names: Sequence[str], slant: bool, places: Any = None) -> None:
    crowded = slant and max(map(len, names)) * len(names) > 50
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(
        range(len(names)) if places is None else places, names, fontsize="small", **style
    )
