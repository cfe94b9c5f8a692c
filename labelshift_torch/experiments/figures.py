"""A study's figures, from the tidy table of trials."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..plots import new_figure, plain_text, save_figure, side_legend
from .summary import SHIFT_NAMES, labelled

# Baselines are grey and dashed; what uses the true mix is dotted.
STYLES = {
    "unweighted": ("#999999", "--"),
    "extra-epochs": ("#555555", "--"),
    "reweighted": ("#0072b2", "-"),
    "corrected": ("#d55e00", "-"),
    "adapted": ("#e69f00", "-"),
    "tracked": ("#d55e00", "-"),
    "retrained": ("#cc79a7", "-"),
    "true-weights": ("#009e73", ":"),
    "commonest": ("#000000", ":"),
}
AXIS_LABELS = {
    "accuracy": "accuracy on held-out target rows",
    "mix_error": "total variation of the mix",
}
MOST_PANELS = 6


def draw_figures(
    table: pd.DataFrame,
    streams: dict[str, dict[str, Tensor]],
    class_names: Sequence[str],
    folder: Path,
) -> None:
    """Write every figure to `folder`/figures, and remove those of an earlier config."""
    figures = {
        f"stream-{name}": stream_figure(name, mixes, class_names) for name, mixes in streams.items()
    }
    for (source, target), rows in labelled(table).groupby(["source", "target"], sort=False):
        name = target if source == "none" else f"{source}-to-{target}"
        for measure in AXIS_LABELS:
            if rows[measure].notna().any():
                figure = figures[f"{measure.replace('_', '-')}-{name}"] = new_figure(7.5, 4)
                plot_measure(rows.dropna(subset=measure), measure, figure.subplots())
    for prefix in ("accuracy", "mix-error", "stream"):
        for stale in folder.glob(f"figures/{prefix}-*.png"):
            stale.unlink()
    for name, figure in figures.items():
        save_figure(figure, folder / "figures" / f"{name}.png")


def plot_measure(rows: pd.DataFrame, measure: str, ax: Axes) -> None:
    """Each method's mean, with bars of one standard error, against the strength of the shift."""
    shifts = list(rows["shift"].unique())
    methods = rows.groupby("method", sort=False)
    markers = dict(zip(rows["estimator"].dropna().unique(), cycle("os^Dv<>P"), strict=False))
    handles, names = [], []
    for place, (name, group) in enumerate(methods):
        values = group.groupby("shift")[measure].agg(["mean", "sem"]).reindex(shifts).fillna(0)
        colour, line = STYLES[group["correction"].iloc[0]]
        marker = markers.get(group["estimator"].iloc[0], ".")
        style: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "markersize": 5,
            "elinewidth": 1,
        }
        if len(shifts) == 1:
            handles.append(ax.errorbar(values["mean"], place, xerr=values["sem"], **style))
            ax.annotate(
                f"{values['mean'].iloc[0]:.3f}",
                (values["mean"].iloc[0], place),
                (0, 6),
                textcoords="offset points",
                ha="center",
            )
        else:
            x = np.arange(len(shifts)) + 0.02 * (place - len(methods) / 2)  # keeps the bars apart
            handles.append(ax.errorbar(x, values["mean"], values["sem"], linestyle=line, **style))
        names.append(str(name))
    source, target = rows["source"].iloc[0], rows["target"].iloc[0]
    sides = [
        f"{kind.capitalize()} {side}"
        for kind, side in ((source, "source"), (target, "target"))
        if kind in SHIFT_NAMES
    ]
    label = f"{AXIS_LABELS[measure]}\n(mean of {rows['seed'].nunique()} seeds ± standard error)"
    if len(shifts) == 1:
        ax.set_yticks(range(len(names)), names)
        ax.set(ylim=(len(names) - 0.5, -0.7), xlabel=label, title=", ".join([*sides, shifts[0]]))
    else:
        ax.set_xticks(range(len(shifts)), shifts, rotation=30 * (len("".join(shifts)) > 55))
        ax.set(xlabel=" → ".join(sides), ylabel=label)
        side_legend(ax, handles, names)
    ax.grid(alpha=0.25)


def stream_figure(pattern: str, mixes: dict[str, Tensor], class_names: Sequence[str]) -> Figure:
    """The true and the tracked share over time, for the classes that move most."""
    truth, tracked = mixes["true"].numpy(), mixes["tracked"].numpy()
    shown = np.sort(np.argsort(-truth.std(0))[:MOST_PANELS])
    figure = new_figure(8, 4.5)
    axes = figure.subplots(
        2, (len(shown) + 1) // 2, sharex=True, sharey=True, squeeze=False
    ).ravel()
    for ax, label in zip(axes, shown, strict=False):
        ax.plot(tracked[:, label], color="#d55e00", linewidth=1, label="tracked")
        ax.plot(truth[:, label], color="black", linewidth=1, label="true")
        ax.set_title(f"class {plain_text(class_names[label])}", fontsize="medium")
    for ax in axes[len(shown) :]:
        ax.remove()
    axes[0].legend(fontsize="small")
    figure.supxlabel(f"batch ({pattern})", fontsize="medium")
    figure.supylabel("share of rows", fontsize="medium")
    return figure
