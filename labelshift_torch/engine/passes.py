"""Evaluation passes over the user's loaders, whose rows go to a `Reweighter`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..discovery.host import Hints, Host
from ..discovery.positions import USE_MASK_FN
from ..discovery.reader import Reader, ScoredRows
from ..tracing.internals import unwrapped_loader
from ..tracing.isolation import own_randomness, side_effects_undone
from ..tracing.nested import copied
from .aligning import Aligner
from .label_counts import read_label_counts
from .loaders import (
    batches_of,
    index_batches,
    is_indexed,
    is_rereadable,
    own_share,
    present,
)
from .ranks import Ranks
from .sampling import BatchSample
from .target import KEPT_ROWS, Target

if TYPE_CHECKING:
    from .reweighter import Reweighter

POSITION_BATCHES = 50  # that show which inputs mark padding; enough for the usual subwords
TOLERATED_UNLABELLED = 0.1  # of the positions that no input marks


class Passes:
    """All its methods are collectives."""

    def __init__(self, reweighter: "Reweighter", host: Host, hints: Hints) -> None:
        self.reweighter, self.ranks = reweighter, reweighter.ranks
        self.reader = Reader(host, hints, reweighter.seed)
        self.is_shared = False
        self._counted_loader: object = None
        self._source_loader: object = None
        self._kept_source = BatchSample(KEPT_ROWS, reweighter.seed)  # if that is an iterator
        self._positions: Tensor | int = 0  # unmarked ones: those with no label, and all

    def read_source(self, loader: Any, limit: int | None = None, only_wiring: bool = False) -> None:
        reader, loader = self.reader, unwrapped_loader(loader)
        with reader.evaluating():
            groups = index_batches(loader, limit) if is_indexed(loader) else None
            batches = present(islice(own_share(loader, groups, self.ranks), limit))
            if isinstance(loader, Iterator):
                self._kept_source = BatchSample(KEPT_ROWS, reader.seed)
                batches = self._kept_source.passing(batches)
            first = list(islice(batches, 1))
            if first and not reader.is_wired:
                reader.learn_alone(copied(first[0], clone=True))
            self.begin(loader)
            if not only_wiring:
                for index, batch in enumerate(
                    reader.host.shown(chain(first, batches), "validation")
                ):
                    self.add_source(reader.source_rows(reader.host.prepared(batch), index))

    def begin(self, loader: Any) -> None:
        """Agree on the wiring, which a rank with no validation batch could not learn."""
        reader, self._source_loader = self.reader, loader
        if not self.is_shared:
            if reader.is_wired and reader.wiring.example_dim is not None:
                more = (
                    batches_of(loader) if is_rereadable(loader) else [copied(reader.example, True)]
                )
                with reader.evaluating():
                    reader.learn_positions(
                        islice(present(more), POSITION_BATCHES), getattr(loader, "batch_size", None)
                    )
            wired = self.ranks.gathered(reader.is_wired)
            if not any(wired):
                raise ValueError("Labelled validation rows are needed, but the loader gave none.")
            is_source_rank = self.ranks.index == wired.index(True)
            payload = (
                (reader.wiring, None if all(wired) else reader.example) if is_source_rank else None
            )
            wiring, example = self.ranks.gathered(payload)[wired.index(True)]  # type: ignore[misc]
            reader.adopt(wiring, reader.example if reader.is_wired else example)
            self.is_shared = True
        self.reweighter.reset(reader.wiring.form.inputs)
        self._positions = 0

    def _is_labelled(self, labels: Any) -> Tensor:
        """A label that is a class counts even if the loss ignores it, as the target has it too."""
        wiring = self.reader.wiring
        marks = [mark for mark in wiring.ignored if not 0 <= mark < wiring.form.num_classes]
        return torch.stack([labels != mark for mark in marks]).all(0)

    def add_source(self, rows: ScoredRows) -> None:
        (scores, labels, mask), wiring = rows, self.reader.wiring
        labelled = self._is_labelled(labels)
        unmarked = torch.ones_like(labelled) if mask is None else mask
        if wiring.example_dim is not None:
            self._positions += torch.stack([(unmarked & ~labelled).sum(), unmarked.sum()])
        self.reweighter.update_source(scores, labels, labelled & unmarked)  # type: ignore[arg-type]

    def read_target(self, target: Target) -> None:
        reader, labels, rows = self.reader, target.labels, 0
        with self.scoring():
            batches = islice(target.batches(), reader.host.batch_limit)
            for index, batch in enumerate(reader.host.shown(batches, "target")):
                scores, _, mask = reader.target_rows(batch, index)
                own = None if labels is None else labels[rows : rows + len(scores)]
                rows += len(scores)
                if own is None or len(own) == len(scores):
                    self.reweighter.update_target(scores, mask, labels=own)
            if labels is not None and len(labels) != rows:
                raise ValueError(
                    f"target_labels has {len(labels):,} entries for {rows:,} target rows. Give one "
                    "for each, with -1 where it is not known."
                )
        self.read_labelled_target()

    def read_labelled_target(self) -> None:
        reader, given = self.reader, self.reweighter.labelled_target
        if given is None:
            return
        with self.scoring():
            rows = Target(given, self.ranks, reader.seed, like=self._source_loader)
            for index, batch in enumerate(rows.batches()):
                batch = reader.host.prepared(copied(batch, clone=True))
                if reader.hints.labels_fn is None and not isinstance(reader.labels(batch), Tensor):
                    raise ValueError("labelled_target must have labels where validation has them.")
                scores, labels, mask = reader.source_rows(batch, index)
                counted = self._is_labelled(labels) & (True if mask is None else mask)
                self.reweighter.update_target(scores, counted, labels=labels)

    def aligner(self, target: Target, loader: Any, limit: int | None = None) -> Aligner:
        """For the `target` and the validation `loader` that were just read."""

        def source() -> Target:
            if isinstance(loader, Iterator):
                return Target(self._kept_source.batches(), Ranks(together=False), self.reader.seed)
            return Target(loader, self.ranks, self.reader.seed, limit=limit)

        return Aligner(self, source, target)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For a pass of our own, whose failure on one rank is raised on all."""
        failure = None
        try:
            with self.reader.evaluating():
                yield
        except Exception as error:
            failure = error
            if hasattr(error, "add_note"):
                error.add_note("This happened while labelshift_torch scored the target's batches.")
        self.ranks.raise_together(failure)

    def warn_of_unlabelled_positions(self) -> None:
        counts = self._positions
        if isinstance(counts, Tensor) and counts[0] > TOLERATED_UNLABELLED * counts[1]:
            warnings.warn(
                "Many validation tokens or pixels have an ignored label that no input marks, so "
                f"such positions of the target count as if they had a class. {USE_MASK_FN}",
                stacklevel=1,
            )

    def read_training_labels(
        self, loader: Any, limit: int | None = None, resumed: bool = False
    ) -> None:
        """Read the training loader's mix, unless it is the loader that was last read."""
        reader, host, found = self.reader, self.reader.host, None
        if self.reweighter.train_prior is not None or loader is self._counted_loader:
            return
        self._counted_loader, classes = loader, reader.wiring.form.num_classes
        if reader.wiring.selection is None:  # else only the loss knows which labels count
            with own_randomness(0, host.device), side_effects_undone(host.module):
                found = read_label_counts(
                    unwrapped_loader(loader),
                    lambda batch: reader.labels(host.prepared(batch)),
                    classes,
                    limit,
                    quick=host.batch_limit is not None,
                )
        if found is not None:
            found.counts[[label for label in reader.wiring.ignored if 0 <= label < classes]] = 0
        self.reweighter.expect_train(found, classes, is_new=not resumed)
