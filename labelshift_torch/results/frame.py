"""An estimate's table for pandas."""

from typing import TYPE_CHECKING, Any

import torch

from .summary import class_figures

if TYPE_CHECKING:
    from .estimate import Estimate

COLUMNS = ["source", "target", "target_low", "target_high", "weight", "weight_low", "weight_high"]


def as_frame(found: "Estimate", level: float) -> Any:
    import pandas as pd

    classes = pd.Index(found.class_names, name="class")
    if not found.groups:
        return pd.DataFrame(class_figures(found, level).numpy(), classes, COLUMNS)
    groups = list(found.groups.values())
    index = pd.MultiIndex.from_product([list(found.groups), classes], names=["group", "class"])
    figures = torch.cat([class_figures(group, level) for group in groups])
    return pd.DataFrame(figures.numpy(), index, COLUMNS).assign(
        rows=[group.num_target for group in groups for _ in classes],
        verdict=[group.verdict for group in groups for _ in classes],
    )
