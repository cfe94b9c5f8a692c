"""What the callbacks share beside their schedule: which mix to correct which rows for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..core.inputs import Array
from ..discovery.host import Hints
from ..streaming.tracker import PriorTracker
from ..tracing.internals import unwrapped_loader
from ..tracing.score_form import ScoreForm
from ..tracing.wrapping import EditedLogits, submodules
from .correcting import CorrectedModel, corrected_logits, corrector_on, new_tracker
from .loaders import is_rereadable
from .reweighter import Reweighter
from .schedule import Schedule


class Adapter(Schedule):
    """The base of both callbacks."""

    def __init__(
        self,
        target: Any,
        reweighter: Reweighter,
        hints: Hints,
        correct: bool,
        track: bool,
        every: int | None,
        max_target_rows: int | None,
    ) -> None:
        self._corrects, self._tracks = correct, track
        self._wired: tuple[Any, Any] | None = None  # the last run's wiring and example
        self.tracker: PriorTracker | None = None
        super().__init__(target, reweighter, hints, every, max_target_rows)

    def _forget_run(self) -> None:
        if hasattr(self, "_passes") and (reader := self._passes.reader).is_wired:
            self._wired = reader.wiring, reader.example
        self._is_correcting = False
        super()._forget_run()

    def _start_training(self, *args: Any, **kwargs: Any) -> None:
        super()._start_training(*args, **kwargs)
        if self._corrects:  # so that a module that cannot be corrected is not trained first
            self._outlets()

    def correct(self, logits: Array) -> Tensor:
        """The target's log-probabilities [n, K] from the module's uncorrected logits [n, K].

        Raises:
            RuntimeError: If there is no estimate yet, or `correct=True` has already done it.
        """
        if self._is_correcting:
            raise RuntimeError("With correct=True, this step's logits are already corrected.")
        return self.reweighter.correct(logits)

    def export(self, model: nn.Module) -> nn.Module:
        """A plain copy of `model`'s network, in eval mode, that returns corrected logits.

        It keeps the latest estimate's mix, whatever rows it is later given, and the channel maps
        if the target's inputs have changed.

        Raises:
            ValueError: If `model` is not the one that the estimate was calibrated on.
        """
        self.reweighter.required()
        name, form = next(iter(self._outlets().items()))
        if name not in submodules(model) or not self._notes.is_of(model):
            raise ValueError(
                "The correction was calibrated on other parameters or buffers than this model's. "
                + self._how_to_validate
            )
        return CorrectedModel.of(self.reweighter, model, name, form)

    def _outlets(self) -> dict[str, ScoreForm]:
        if not self._notes.outlets:
            cause = (
                "The logits are not one direct output of the module or of one of its submodules, "
                "so they cannot be corrected in place. Return them from forward, or name them "
                "with logits_fn=lambda module, batch: ... ."
                if self._hints.logits_fn is None
                else "What logits_fn returns is computed outside any submodule, so there is no "
                "output to replace. Let a submodule return it."
            )
            raise ValueError(f"{cause} Or leave correct=False, and call callback.correct(logits).")
        return self._notes.outlets

    def _corrections(
        self, loaders: list[tuple[Any, int | None]], track: bool
    ) -> list[EditedLogits]:
        """For each loader and its limit, what corrects its rows: for the mix that the user has
        pinned, or else for their own, which for a stream is tracked as it goes."""
        engine, reader = self._engine, self._passes.reader
        is_pinned = self._given_target is not None or self._notes.is_pinned
        self._bring_up_to_date()
        # A checkpoint of version 1 has no validation rows to estimate another mix with.
        is_pinned = is_pinned or engine.validation_rows is None
        edits = []
        for loader, limit in loaders:
            is_known, loader = is_pinned, unwrapped_loader(loader)
            if (
                not is_pinned
                and reader.is_wired
                and all(engine.ranks.gathered(is_rereadable(loader)))
            ):
                engine.reset()
                self._passes.read_target(target := self._as_target(loader, limit))
                engine.compute(False, self._aligner(target))
                self._notes.target, is_known = [], True
            maps = engine.maps if is_known and self._corrects else None
            correct: Callable[[Tensor], Tensor | None]
            if track or not is_known:
                self.tracker = new_tracker(engine, is_known, maps, reader.host.device)
                correct = partial(self._tracked, self.tracker)
            else:
                correct = corrector_on(engine, maps, reader.host.device)
            edits.append(
                corrected_logits(reader.host.module, self._outlets(), correct, engine.inputs, maps)
            )
        return edits

    def _bring_up_to_date(self) -> None:
        """The calibration must fit this very model, and a given target's estimate that target."""
        engine, passes, has_target = self._engine, self._passes, self._given_target is not None
        is_stale = engine.estimate is None or (has_target and self._target_has_changed())
        if self._source() is not None:
            self._read_again(has_target, is_stale)
        elif engine.estimate is None:
            self._required_source("There is no estimate yet")
        elif is_stale:
            self._required_source("The last estimate is for another target")
        elif self._model_has_changed():
            self._required_source("The model has changed since it was calibrated")
        elif self._wired is not None:
            passes.reader.adopt(*self._wired)

    def _tracked(self, tracker: PriorTracker, rows: Tensor) -> Tensor | None:
        tracker.update(rows)
        return tracker.correct(rows) if self._corrects else None

    def _check_corrected(self, edit: EditedLogits, step_name: str) -> None:
        if not edit.was_used:
            raise RuntimeError(
                f"{step_name} did not compute its logits with the submodule that validation uses, "
                "so nothing was corrected. Leave correct=False, and call callback.correct(logits)."
            )
