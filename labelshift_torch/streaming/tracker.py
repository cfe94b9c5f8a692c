"""Follow the class mix of a stream, batch by batch."""

from numbers import Integral
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from ..core.audit import Audit
from ..core.calibration import Calibration, fit_rows
from ..core.correction import class_weights
from ..core.inputs import Array, as_prior, both_columns, check_choice, normalised_logs
from ..core.numerics import as_result, piece_rows, plain_torch, working_device
from ..core.rows import Rows
from ..core.storage import PathLike, State, load_state, moved, save_state, stamp, unstamp
from ..diagnostics.samples import at_most, sampled_source
from .adaptive import FilterBank
from .alarm import Alarm
from .fixed import Decay, Descent, Window
from .intake import as_batch, raise_faults_once
from .motions import chain_on

if TYPE_CHECKING:
    from ..estimation.result import Estimate

Follower: TypeAlias = FilterBank | Window | Decay | Descent

FORMAT_VERSION = 1
MODES: dict[str, type[Follower]] = {
    "adaptive": FilterBank,
    "window": Window,
    "decay": Decay,
    "sgd": Descent,
}
DEFAULT_MEMORY = 1000
VALIDATION_ROWS = 200_000
LARGEST_WINDOW = 2**29  # rows times classes: 4 GiB
PLAIN_STATE = ("mode", "inputs", "unestimated", "_source_prior", "_known", "_top")


class PriorTracker:
    """The class mix of a stream of unlabelled rows, as it drifts and jumps.

    Args:
        val_logits: [n, K] outputs on held-out source rows, or [n] for two classes.
        val_labels: [n] their class indices.
        train_prior: [K] the source mix (shares or counts), if it is not the validation mix.
        mode: "adaptive", which needs no tuning; or "window", "decay" or "sgd".
        memory: the rows that those three remember; 1,000 by default.
        level: the chance that `alarm` is ever raised on a stream with no shift.
        inputs: "logits" or "probabilities", for validation and stream alike.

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
    ) -> None:
        _check_settings(mode, memory, level)
        source = sampled_source(val_logits, val_labels, inputs, VALIDATION_ROWS, 0)
        given = source.label_counts() if train_prior is None else train_prior
        prior = as_prior(given, "train_prior", source.num_classes, source.values.device)
        self.mode, self.inputs = mode, inputs
        self.device = val_logits.device if isinstance(val_logits, Tensor) else prior.device
        self._start(source, fit_rows(source, "shrunk", prior), prior, prior, memory, level)

    @classmethod
    @plain_torch()
    def from_estimate(
        cls,
        found: "Estimate",
        *,
        mode: str = "adaptive",
        memory: int | None = None,
        level: float = 0.05,
    ) -> "PriorTracker":
        """A tracker that starts at `found.target_prior`, with its calibration and source rows."""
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
        device = source.values.device
        calibration = Calibration.from_state_dict(moved(found.calibration.state_dict(), device))
        prior, start = (p.to(device).double() for p in (found.source_prior, found.target_prior))
        self._start(source, calibration, prior, start, memory, level)
        return self

    def _start(
        self,
        source: Rows,
        calibration: Calibration,
        prior: Tensor,
        start: Tensor,
        memory: int | None,
        level: float,
    ) -> None:
        assert source.labels is not None
        counts, device = source.label_counts(), prior.device
        if ((prior == 0) & (counts > 0)).any():
            raise ValueError(
                "train_prior is 0 for a class that has validation rows, so its weight would be "
                "infinite. Give it a share, or drop those rows."
            )
        self._calibration, self._source_prior, self._top = calibration, prior, source.top
        self._known = counts.nonzero()[:, 0]
        self.unestimated: list[int] = (counts == 0).nonzero()[:, 0].tolist()
        self._audit = Audit(self.inputs, device)
        self._mix: Tensor | None = None

        step = piece_rows(source.num_classes, device)
        parts = [source[first : first + step] for first in range(0, len(source), step)]
        predicted = torch.cat([self._log_likelihood(part.dense()).argmax(1) for part in parts])
        self._alarm = Alarm.start(predicted, source.labels, counts, prior, level)
        start = start[self._known] + 1e-12
        start = start / start.sum()
        self._follower: Follower
        if self.mode == "adaptive":
            sample = self._log_likelihood(at_most(source, 500, 0).dense())
            self._follower = FilterBank.start(start, self._likelihoods(sample), len(source))
            chain_on(device)  # built now, as it is copied from the host
        else:
            memory = int(memory or DEFAULT_MEMORY)
            if self.mode == "window" and memory * len(prior) > LARGEST_WINDOW:
                raise ValueError(
                    f"a window of {memory} rows by {len(prior)} classes is too large to keep. "
                    'Use mode="decay", which keeps no rows.'
                )
            means = _class_means(parts, counts, self._known)
            self._follower = MODES[self.mode](means, start, memory)  # type: ignore[call-arg,arg-type]

    def _log_likelihood(self, log_probs: Tensor) -> Tensor:
        return self._calibration.log_likelihood(log_probs.double())

    def _likelihoods(self, log_likelihood: Tensor) -> Tensor:
        return (log_likelihood[:, self._known] if self.unestimated else log_likelihood).softmax(1)

    def _log_probs(self, table: Tensor) -> Tensor:
        """As the validation rows were kept, so that one calibration serves both."""
        log_probs = normalised_logs(both_columns(table, self.inputs), self.inputs)
        return Rows.of(log_probs, self._top).dense()

    @plain_torch()
    def update(self, logits: Array) -> None:
        """Take in the next rows of the stream: [n, K], or [n] for two classes, for any n.

        A bad row raises ValueError: on the CPU at once, and the batch is left out. On an
        accelerator, for which this never waits, the row is left out and the next read raises.
        """
        device = self._source_prior.device
        table = as_batch(logits, self.num_classes, device)
        if not len(table):
            return
        chunks = table.split(max(1, min(4096, 2**21 // self.num_classes)))
        for chunk in chunks:
            self._audit.scores(chunk)
        if device.type == "cpu":
            raise_faults_once(self._audit)
        self._mix = None
        for chunk in chunks:
            log_probs = self._log_probs(chunk).double()
            good = log_probs[:, :1].isfinite()
            log_likelihood = self._log_likelihood(log_probs).where(good, 0)
            self._alarm.update(log_likelihood.argmax(1), good[:, 0].double())
            if self.mode == "adaptive":
                self._follower.update(self._likelihoods(log_likelihood))
            else:
                self._follower.update(log_probs.exp().where(good, 0))

    def _current_mix(self) -> Tensor:
        if self._mix is None:
            self._mix, prior = self._follower.mix, self._source_prior
            if self.unestimated:
                self._mix = prior.index_copy(0, self._known, self._mix * prior[self._known].sum())
        return self._mix

    def _raise_late_faults(self) -> None:
        if self._source_prior.device.type != "cpu":
            raise_faults_once(self._audit)

    @property
    def num_classes(self) -> int:
        return len(self._source_prior)

    @property
    def rows_seen(self) -> int:
        return self._alarm.rows

    @property
    def source_prior(self) -> Tensor:
        return as_result(self._source_prior, self.device).clone()

    @property
    @plain_torch()
    def target_prior(self) -> Tensor:
        """[K]: the mix that the next rows are expected to have."""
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
        """Calibrated log-probabilities [n, K] under the current mix. A NaN row stays NaN."""
        table = as_batch(logits, self.num_classes, self._source_prior.device)
        device = logits.device if isinstance(logits, Tensor) else self.device
        if not len(table):
            return as_result(table.new_empty(0, self.num_classes), device)
        log_probs = self._log_probs(table)
        prior = self._current_mix().clamp(min=1e-3 / self.num_classes)  # rule no class out
        corrected = (self._log_likelihood(log_probs) + prior.log()).log_softmax(1)
        return as_result(corrected.where(log_probs[:, :1].isfinite(), torch.nan), device)

    def state_dict(self) -> State:
        """CPU tensors and builtins, from which `from_state_dict` resumes exactly."""
        return stamp("PriorTracker", FORMAT_VERSION, self._state())

    def _state(self) -> State:
        return {
            **{name: getattr(self, name) for name in PLAIN_STATE},
            "calibration": dict(self._calibration.state_dict()),
            "follower": vars(self._follower),
            "alarm": vars(self._alarm),
            "audit": vars(self._audit),
        }

    @plain_torch()
    def _restore(self, state: State, device: torch.device | str) -> "PriorTracker":
        self.device = torch.device(device)
        state = moved(state, working_device(self.device))
        vars(self).update({name: state[name] for name in PLAIN_STATE})
        self._calibration = Calibration.from_state_dict(state["calibration"])
        self._follower = MODES[self.mode](**state["follower"])
        self._alarm, self._mix = Alarm(**state["alarm"]), None
        self._audit = Audit(self.inputs, self._source_prior.device)
        vars(self._audit).update(state["audit"])
        chain_on(self._source_prior.device)
        return self

    def to(self, device: torch.device | str) -> "PriorTracker":
        """Move to the device that the stream's batches are on, and return `self`."""
        return self._restore(self._state(), device)

    @classmethod
    def from_state_dict(cls, state: State, device: torch.device | str = "cpu") -> "PriorTracker":
        return cls.__new__(cls)._restore(unstamp("PriorTracker", FORMAT_VERSION, state), device)

    def save(self, path: PathLike) -> None:
        save_state(path, self.state_dict())

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "cpu") -> "PriorTracker":
        return cls.from_state_dict(load_state(path), device)


def _check_settings(mode: str, memory: int | None, level: float) -> None:
    check_choice(mode, "mode", tuple(MODES))
    if memory is not None and mode == "adaptive":
        raise ValueError('mode="adaptive" chooses its own memory; leave memory out or name a mode')
    if memory is not None and not (isinstance(memory, Integral) and memory >= 1):
        raise ValueError(f"memory must be a whole number of rows, at least 1; got {memory!r}")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}")


def _class_means(parts: list[Rows], counts: Tensor, known: Tensor) -> Tensor:
    """The mean output [K] of each class that has rows, as columns."""
    sums, place = counts.new_zeros(len(known), len(counts)), (counts > 0).cumsum(0) - 1
    for part in parts:
        sums.index_add_(0, place[part.labels], part.dense().double().exp())
    return sums.div_(counts[known, None]).mT
