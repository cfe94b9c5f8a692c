"""Following one of Lightning's validation runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from .batches import copied
from .isolation import fingerprint, wrapped
from .session import Session
from .survey import Survey
from .target import batch_rows


class ValidationRun:
    """Takes the source rows from one of Lightning's validation runs as it goes."""

    def __init__(self, session: Session, patches: ExitStack, rehearsal: bool) -> None:
        """A `rehearsal`, such as the sanity check, only works out the wiring."""
        trainer, settings = session.trainer, session.settings
        self._session, self._reader = session, session.reader
        self._is_rehearsal = rehearsal
        self._in_fit = trainer.state.fn == "fit"
        self._with_target = session.estimate_is_due or not self._in_fit
        source = session.source()
        assert source is not None
        self._survey = Survey(trainer, settings, self._reader, source[0])
        self._target = session.target if self._with_target else None
        self._watching = self._learnt = False
        self._raw: Any = None
        self._model: Tensor | None = None
        patches.enter_context(wrapped(trainer.strategy, "validation_step", self._step))
        patches.enter_context(wrapped(trainer.precision_plugin, "convert_input", self._keep_raw))

    def _keep_raw(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        """The only call that sees a batch as its loader made it."""
        if not self._learnt:
            self._raw = copied(batch, clone=True)
        return convert(batch)

    def before_batch(self, dataloader_idx: int) -> None:
        self._watching = dataloader_idx == self._session.settings.source_loader
        if self._watching and not self._learnt:
            self._reader.example = self._raw

    def _step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if not self._watching:
            return step(batch, *args)
        size = batch_rows(batch)
        read = self._reader.watch if self._learnt else self._reader.learn
        output, rows = read(batch, lambda: step(batch, *args))
        self._learnt = True
        if not self._is_rehearsal:
            self._survey.add_source(rows, size)
        return output

    def after_batch(self) -> None:
        if self._watching and not self._is_rehearsal and self._model is None:
            self._read_target()

    def _read_target(self) -> None:
        """After the first step, averaged weights are in place and buffers are synchronised."""
        self._model = fingerprint(self._reader.module)
        self._survey.share_wiring()
        if self._target is not None:
            self._survey.read_target(self._target)

    def finish(self) -> None:
        if self._is_rehearsal:
            return
        if self._model is None:  # this rank had no batch, but still has its share of the target
            self._read_target()
        assert self._model is not None
        session = self._session
        tolerant = self._in_fit and session.memory.weights is not None
        session.memory.validations += self._in_fit
        session.conclude(self._survey, self._with_target, self._model, tolerant)
