"""Follow the class mix of a stream, batch by batch."""

from numbers import Integral

import torch
from torch import Tensor

from ..alignment.map import Alignment, alignment_from_state, alignment_state
from ..calibration.correction import Corrector, class_weights
from ..calibration.fit import Calibration, fit_rows
from ..core.audit import Audit
from ..core.classes import Classes, ClassNames
from ..core.inputs import Array, as_column, check_choice, counted_rows, shape_of
from ..core.numerics import as_result, piece_rows, plain_torch, working_device
from ..core.rows import Rows
from ..core.samples import at_most
from ..core.storage import PathLike, State, moved, save_state
from ..results.arrays import sampled
from ..results.estimate import Estimate
from ..results.formats import CLASSES
from .adaptive import FilterBank
from .alarm import Alarm
from .fixed import Decay, Descent, MomentMatcher, Window
from .formats import ALARM, AUDIT, FILTERS, READER, TRACKER, TRACKER_FORMAT
from .intake import as_batch, inspect, raise_faults_once
from .motions import chain_on
from .reader import LikelihoodReader

FIXED_MODES: dict[str, type[MomentMatcher]] = {"window": Window, "decay": Decay, "sgd": Descent}
DEFAULT_MEMORY = 1000
VALIDATION_ROWS = 200_000
CHUNK_ROWS, CHUNK_VALUES = 4096, 2**21  # a longer batch is taken in as several, in order


class PriorTracker:
    """The class mix of a stream of unlabelled rows, as it drifts and jumps.

    Args:
        val_logits: [n, K] outputs on held-out source rows, or [n] for two classes.
        val_labels: [n] their classes, by index or name.
        train_prior: [K] the source mix (shares or counts), if it is not the validation mix.
        mode: "adaptive", which needs no tuning; or "window", "decay" or "sgd".
        memory: the rows that those three remember; 1,000 by default.
        level: the chance that `alarm` is ever raised on a stream with no shift.
        inputs: "logits" or "probabilities", for validation and stream alike.
        class_names: [K] names in the order of the columns; by default a data frame's columns.

    Raises:
        ValueError: as `estimate` does, and for settings that do not go together.

    >>> val = [[4.0, -4.0], [-4.0, 4.0]] * 100
    >>> tracker = PriorTracker(val, [0, 1] * 100)
    >>> tracker.update([[4.0, -4.0]] * 200)
    >>> float(tracker.target_prior[0]) > 0.95, tracker.alarm
    (True, True)
    """

    @plain_torch()
    def __init__(
        self,
        val_logits: Array,
        val_labels: Array,
        train_prior: Array | None = None,
        *,
        mode: str = "adaptive",
        memory: int | None = None,
        level: float = 0.05,
        inputs: str = "logits",
        class_names: ClassNames | None = None,
    ) -> None:
        _check_settings(mode, memory, level)
        statistics = sampled(val_logits, val_labels, inputs, 0, class_names, rows="all")
        evidence = statistics.source_evidence(train_prior)
        assert evidence.source is not None
        source, prior = at_most(evidence.source, VALIDATION_ROWS, 0), evidence.source_prior
        self.mode, self.inputs, self.classes = mode, inputs, statistics.classes
        self._two_columns = shape_of(val_logits, "val_logits")[1:] == (2,)
        self.device = val_logits.device if isinstance(val_logits, Tensor) else prior.device
        self._start(source, fit_rows(source, "shrunk", prior), prior, prior, memory, level)

    @classmethod
    @plain_torch()
    def from_estimate(
        cls,
        found: Estimate,
        *,
        mode: str = "adaptive",
        memory: int | None = None,
        level: float = 0.05,
    ) -> "PriorTracker":
        """A tracker that starts at `found.target_prior`, with its calibration and source rows.

        If `found` has aligned the target with the source, the stream is aligned in the same way.
        The other arguments are as for `PriorTracker`. An estimate that was loaded from a file holds
        no rows, and raises ValueError.
        """
        _check_settings(mode, memory, level)
        source = None if found.evidence is None else found.evidence.source
        if source is None or found.inputs == "features":
            raise ValueError(
                "this estimate holds no validation outputs: it was loaded from a file, made from "
                "features, or collected without keep_rows=True. "
                "Use PriorTracker(val_logits, val_labels)."
            )
        self = cls.__new__(cls)
        self.mode, self.inputs, self.device = mode, found.inputs, found.target_prior.device
        device, self._two_columns, self.classes = source.values.device, False, found.classes
        calibration = Calibration.from_state_dict(moved(found.calibration.state_dict(), device))
        prior, start = (p.to(device).double() for p in (found.source_prior, found.target_prior))
        alignment = alignment_from_state(moved(alignment_state(found.alignment), device))
        self._start(source, calibration, prior, start, memory, level, alignment)
        return self

    def _start(
        self,
        source: Rows,
        calibration: Calibration,
        prior: Tensor,
        start: Tensor,
        memory: int | None,
        level: float,
        alignment: Alignment | None = None,
    ) -> None:
        assert source.labels is not None
        counts, device = source.label_counts(), prior.device
        self._reader, predicted = LikelihoodReader.fit(source, calibration, self.inputs)
        self._reader.alignment = alignment
        self._source_prior, self._audit = prior, Audit(self.inputs, device)
        self.unestimated: list[int] = (counts == 0).nonzero()[:, 0].tolist()
        self._alarm = Alarm.start(predicted, source.labels, counts, prior, level)
        self._mix: Tensor | None = None
        self._follower: FilterBank | MomentMatcher
        start = start[self._reader.known] + 1e-12
        start = start / start.sum()
        if self.mode == "adaptive":
            sample = calibration.log_likelihood(at_most(source, 500, 0).dense().double())
            self._follower = FilterBank.start(start, self._reader.likelihoods(sample), len(source))
            chain_on(device)  # built now, as it is copied from the host
        else:
            kind = FIXED_MODES[self.mode]
            self._follower = kind.of(source, self._reader, start, int(memory or DEFAULT_MEMORY))

    @plain_torch()
    def update(self, logits: Array, mask: Array | None = None) -> None:
        """Take in the next rows of the stream: [n, K], or [n] for two classes, for any n.

        Tokens or pixels [n, ..., K] are taken in as rows, and `mask` [n, ...] marks those that
        count. Dropping the others waits for the device.

        A bad row raises ValueError: on the CPU at once, and the batch is left out. On an
        accelerator, for which this never waits, the row is left out and the next read raises.
        """
        scores = as_batch(logits, self.classes, self._two_columns, self._source_prior.device)
        given = None if mask is None else as_column(mask, "mask", scores.shape[:-1], scores.device)
        table, counted = scores.flatten(0, -2), counted_rows(scores, None, given)
        table = table if counted is None else table[counted]
        self.classes = self.classes.with_columns(logits, "logits")
        if not len(table):
            return
        chunks = table.split(max(1, min(CHUNK_ROWS, CHUNK_VALUES // self.num_classes)))
        for chunk in chunks:
            inspect(self._audit, chunk, "the stream")
        self._mix = None
        for chunk in chunks:
            log_probs = self._reader.log_probs(chunk)
            good = log_probs[:, :1].isfinite()
            log_likelihood = self._reader.calibration.log_likelihood(log_probs).where(good, 0)
            self._alarm.update(log_likelihood.argmax(1), good[:, 0].double())
            aligned = self._reader.aligned(log_likelihood)
            if self.mode == "adaptive":
                self._follower.update(self._reader.likelihoods(aligned.where(good, 0)))
            else:
                self._follower.update(self._reader.outputs(log_probs, aligned).where(good, 0))

    def _current_mix(self) -> Tensor:
        if self._mix is None:
            self._mix, prior = self._follower.mix, self._source_prior
            if self.unestimated:
                known = self._reader.known
                self._mix = prior.index_copy(0, known, self._mix * prior[known].sum())
        return self._mix

    def _raise_late_faults(self) -> None:
        if self._source_prior.device.type != "cpu":
            raise_faults_once(self._audit, "the stream")

    @property
    def num_classes(self) -> int:
        """K."""
        return self.classes.count

    @property
    def class_names(self) -> list[str]:
        """[K] the classes, in the order of every result."""
        return self.classes.shown

    @property
    def rows_seen(self) -> int:
        """The stream's rows so far."""
        return self._alarm.rows

    @property
    def source_prior(self) -> Tensor:
        """[K]: the mix that the weights are relative to."""
        return as_result(self._source_prior, self.device).clone()

    @property
    @plain_torch()
    def target_prior(self) -> Tensor:
        """[K]: the stream's class mix now."""
        self._raise_late_faults()
        return as_result(self._current_mix(), self.device).clone()

    @property
    def weights(self) -> Tensor:
        """[K]: β = target_prior / source_prior."""
        return class_weights(self.source_prior, self.target_prior)

    @property
    def alarm(self) -> bool:
        """Whether the stream has been shown to differ from the source. Once true, it stays so."""
        return self.alarm_row is not None

    @property
    def alarm_row(self) -> int | None:
        """How many rows had been seen when the alarm was raised."""
        self._raise_late_faults()
        return int(self._alarm.raised_at) or None

    @plain_torch()
    def correct(self, logits: Array) -> Tensor:
        """Calibrated log-probabilities [n, K] under the current mix.

        A bad row raises ValueError on the CPU, and gives a row of NaN on an accelerator.
        """
        scores = as_batch(logits, self.classes, self._two_columns, self._source_prior.device)
        table, device = (
            scores.flatten(0, -2),
            logits.device if isinstance(logits, Tensor) else self.device,
        )
        if not len(table):
            return as_result(scores.new_empty(*scores.shape[:-1], self.num_classes), device)
        if table.is_cpu:
            inspect(Audit(self.inputs, table.device), table, "logits")
        mix = self._current_mix().clamp(min=1e-3 / self.num_classes)  # rule no class out
        corrector = Corrector(
            self._reader.calibration, mix, self._source_prior, self.inputs, self._reader.alignment
        )
        chunks = table.split(piece_rows(self.num_classes, table.device))
        parts = [corrector.from_log_probabilities(self._reader.log_probs(rows)) for rows in chunks]
        return as_result(torch.cat(parts).contiguous(), device).unflatten(0, scores.shape[:-1])

    def state_dict(self) -> State:
        """CPU tensors and builtins, from which `from_state_dict` resumes exactly."""
        return TRACKER_FORMAT.write(self._state())

    def _state(self) -> State:
        calibration = dict(self._reader.calibration.state_dict())
        return TRACKER.write(self) | {
            "classes": CLASSES.write(self.classes),
            "reader": READER.write(self._reader) | {"calibration": calibration},
            "alignment": alignment_state(self._reader.alignment),
            "follower": FILTERS[self.mode].write(self._follower),
            "alarm": ALARM.write(self._alarm),
            "audit": AUDIT.write(self._audit),
        }

    @plain_torch()
    def _restore(self, state: State, device: torch.device | str) -> "PriorTracker":
        self.device = torch.device(device)
        state = moved(state, working_device(self.device))
        vars(self).update(TRACKER.read(state))
        self.classes = Classes(**CLASSES.read(state["classes"]))
        calibration = Calibration.from_state_dict(state["reader"]["calibration"])
        self._reader = LikelihoodReader(calibration=calibration, **READER.read(state["reader"]))
        self._reader.alignment = alignment_from_state(state["alignment"])
        kind = FIXED_MODES.get(self.mode, FilterBank)
        self._follower = kind(**FILTERS[self.mode].read(state["follower"]))
        self._alarm, self._mix = Alarm(**ALARM.read(state["alarm"])), None
        self._audit = Audit(self.inputs, self._source_prior.device)
        vars(self._audit).update(AUDIT.read(state["audit"]))
        chain_on(self._source_prior.device)
        return self

    def to(self, device: torch.device | str) -> "PriorTracker":
        """Move to the device that the stream's batches are on, and return `self`."""
        return self._restore(self._state(), device)

    @classmethod
    def from_state_dict(cls, state: State, device: torch.device | str = "cpu") -> "PriorTracker":
        """The tracker that `state_dict` gave, in this release or an earlier one, on `device`."""
        return cls.__new__(cls)._restore(TRACKER_FORMAT.read(state), device)

    def save(self, path: PathLike) -> None:
        """Write the state to a file, whole or not at all."""
        save_state(path, self.state_dict())

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "cpu") -> "PriorTracker":
        """Read what `save` wrote. A damaged or foreign file raises ValueError; no code can run."""
        return cls.from_state_dict(TRACKER_FORMAT.load(path), device)


def _check_settings(mode: str, memory: int | None, level: float) -> None:
    check_choice(mode, "mode", ("adaptive", *FIXED_MODES))
    if memory is not None and mode == "adaptive":
        raise ValueError('mode="adaptive" chooses its own memory; leave memory out or name a mode')
    if memory is not None and not (isinstance(memory, Integral) and memory >= 1):
        raise ValueError(f"memory must be a whole number of rows, at least 1; got {memory!r}")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}")
