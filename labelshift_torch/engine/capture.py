"""Following a framework's validation run."""

from contextlib import ExitStack
from typing import Any

from ..discovery.observation import Observation
from ..tracing.internals import loader_over
from ..tracing.isolation import own_randomness, side_effects_undone
from ..tracing.nested import copied
from .loaders import (
    batches_of,
    index_batches,
    is_indexed,
    is_on_every_rank,
    is_rereadable,
    present,
    unpadded_rows,
)
from .passes import Passes


class SourceCapture:
    """Takes the source rows from a framework's own validation run, with no forward pass of ours."""

    def __init__(self, passes: Passes, loader: Any) -> None:
        self._passes, self._reader, self._loader = passes, passes.reader, loader
        self.has_begun, self._counts = False, True
        self._batch: Any = None
        self._padded_batch: int | None = None  # the one in which a sampler repeats a row
        if (real := unpadded_rows(loader)) is not None and is_indexed(loader):
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            if real < len(sampler):
                self._padded_batch = real // getattr(loader.batch_sampler, "batch_size", 1)

    def before_step(self, batch: Any, batch_idx: int, patches: ExitStack) -> None:
        """`patches` must be closed before `after_step`."""
        reader = self._reader
        self._batch = copied(batch, clone=not reader.is_wired or reader.wiring.needs_own_pass)
        self._index, self._scores, self._seen = batch_idx, [], None  # type: ignore[var-annotated]
        if batch is None:
            return
        if not reader.is_wired:
            self._seen = seen = reader.observation(batch)
            patches.enter_context(seen.recording())
        elif not reader.wiring.needs_own_pass:
            patches.enter_context(reader.capturing(self._scores))

    def after_step(self, result: Any) -> None:
        reader, batch, self._batch = self._reader, self._batch, None
        if batch is None:
            return
        seen: Observation | None = self._seen
        if seen is not None:
            seen.result, self._seen = result, None
            self._scores.append(reader.learn(seen, copied(batch, clone=True), self._raw(batch)))
        elif not self._scores and not self.has_begun and not reader.wiring.needs_own_pass:
            with (
                side_effects_undone(reader.host.module),
                reader.evaluating(),
            ):  # as after a switch to an averaged copy
                reader.learn_alone(reader.example)
            self._passes.is_shared = False
        self.begin(batch)
        if not self._counts:
            return
        if self._scores and self._index != self._padded_batch:
            return self._passes.add_source(reader.rows(self._scores.pop(), batch))
        with reader.evaluating():
            batches = [batch]
            if self._index == self._padded_batch:
                unpadded = index_batches(self._loader)[self._index : self._index + 1]
                batches = [
                    reader.host.prepared(b) for b in batches_of(loader_over(self._loader, unpadded))
                ]
            for own in present(batches):
                self._passes.add_source(reader.source_rows(own, self._index))

    def begin(self, first_batch: Any = None) -> None:
        """A collective, which a rank with no batch must call itself."""
        if not self.has_begun:
            self.has_begun, ranks = True, self._passes.ranks
            self._passes.begin(self._loader)
            if ranks.count > 1 and unpadded_rows(self._loader) is None:
                self._counts = not is_on_every_rank(first_batch, ranks) or ranks.index == 0

    def _raw(self, batch: Any) -> Any:
        """The first batch as its loader yields it, before any hook could change it."""
        if not self._reader.host.changes_batches() or not is_rereadable(self._loader):
            return batch
        with own_randomness(0, self._reader.host.device):
            return next(present(batches_of(self._loader)))
