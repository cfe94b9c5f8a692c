"""Correcting a module's outputs, while a framework predicts or as an exported model."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..alignment.channels import ChannelMaps, hook, hooked
from ..discovery.host import Host
from ..streaming.tracker import PriorTracker
from ..tracing.internals import uncompiled
from ..tracing.isolation import eager
from ..tracing.score_form import ScoreForm
from ..tracing.wrapping import EditedLogits, submodules
from .collecting import as_given
from .reweighter import Reweighter


class CorrectedModel(nn.Module):
    """`network` with its logits corrected for the target, in the shape that they had.

    It takes `network` for its own, and hooks the channel `maps` into it.
    """

    def __init__(
        self,
        network: nn.Module,
        corrector: nn.Module,
        form: ScoreForm,
        inputs: str,
        maps: ChannelMaps | None,
    ) -> None:
        super().__init__()
        self.network, self.corrector, self.form, self.inputs = network, corrector, form, inputs
        self.maps, layers = maps, submodules(network)
        for site, edit in maps.by_site.items() if maps else ():
            hook(layers[site.name], site, edit)

    @classmethod
    def of(cls, reweighter: Reweighter, model: nn.Module, name: str, form: ScoreForm) -> Any:
        """Around a copy of `model`'s submodule `name`, in eval mode."""
        maps, device = reweighter.maps and reweighter.maps.within(name), Host(model).device
        network = uncompiled(copy.deepcopy(submodules(model)[name]))
        corrector = corrector_on(reweighter, maps, device)
        return cls(network, corrector, form, reweighter.inputs, maps and maps.to(device)).eval()

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        scores = self.form.scores(self.network(*args, **kwargs))
        return self.form.shaped_like(
            scores, self.corrector(self.form.rows_of_kind(scores, self.inputs))
        )


def corrector_on(
    reweighter: Reweighter, maps: ChannelMaps | None, device: torch.device
) -> nn.Module:
    return reweighter.serving(maps).corrector().to(device)


class _AlignedLogits(EditedLogits):
    """Within a `with`, the module also runs through `maps`; eagerly, as graphs miss new hooks."""

    def __init__(self, maps: ChannelMaps, module: nn.Module, *args: Any) -> None:
        super().__init__(module, *args)
        self._maps, self._layers = maps.to(Host(module).device).by_site, submodules(module)
        self._hooks = ExitStack()

    def __enter__(self) -> None:
        self._hooks.enter_context(eager())
        self._hooks.enter_context(hooked(self._layers, self._maps))
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._hooks.close()


def corrected_logits(
    module: nn.Module,
    outlets: dict[str, ScoreForm],
    correct: Callable[[Tensor], Tensor | None],
    inputs: str,
    maps: ChannelMaps | None,
) -> EditedLogits:
    """`correct` takes rows of `inputs` to log-probabilities, or returns None to leave them."""

    def edit(form: ScoreForm, scores: Tensor) -> Tensor | None:
        with torch.autocast(scores.device.type, enabled=False):
            log_probs = correct(form.rows_of_kind(scores, inputs))
        return None if log_probs is None else form.shaped_like(scores, log_probs)

    if maps is None:
        return EditedLogits(module, outlets, edit)
    return _AlignedLogits(maps, module, outlets, edit)


def new_tracker(
    reweighter: Reweighter, from_estimate: bool, maps: ChannelMaps | None, device: torch.device
) -> PriorTracker:
    """It starts at the estimate if that still has its rows, and else at the source's mix."""
    estimate, rows = reweighter.estimate, reweighter.validation_rows
    if (
        from_estimate
        and estimate is not None
        and estimate.evidence is not None
        and estimate.evidence.source is rows
    ):
        return PriorTracker.from_estimate(reweighter.serving(maps)).to(device)
    if rows is None:
        raise ValueError("Following a mix needs this model's validation outputs. Validate first.")
    scores, labels = as_given(rows, reweighter.inputs)
    return PriorTracker(scores, labels, reweighter.data_prior, inputs=reweighter.inputs).to(device)
