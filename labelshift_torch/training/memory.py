"""What the callback knows between Trainer calls, and stores in checkpoints."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch import Tensor

from ..core.storage import State, stamp, unstamp
from ..results.estimate import Estimate
from .scores import ScoreForm

FORMAT_VERSION = 1


@dataclass
class Memory:
    estimate: Estimate | None = None
    weights: Tensor | None = None
    history: list[Tensor] = field(default_factory=list)
    train_prior: Tensor | None = None
    untrained: list[int] = field(default_factory=list)  # classes with no row in `train_prior`
    label_counts: State | None = None
    applied_weights: Tensor | None = None  # the β that the model has been trained with
    validations: int = 0
    validation_owed: bool = False  # saved between a training batch and the validation after it
    held: bool = False  # whether the label-shift check has made the callback assume no shift
    model: Tensor | None = None  # fingerprint of the parameters that the calibration fits
    rows_are_current: bool = False  # whether the estimate's rows are from that model too
    target: list[float] = field(default_factory=list)  # signature of the estimate's target
    outlets: dict[str, ScoreForm] = field(default_factory=dict)

    def required_estimate(self) -> Estimate:
        if self.estimate is None:
            raise RuntimeError("There is no estimate yet. Run trainer.fit or trainer.validate.")
        return self.estimate

    def required_outlets(self) -> dict[str, ScoreForm]:
        if not self.outlets:
            raise ValueError(
                "The logits are not one direct output of the module or of one of its submodules, "
                "so they cannot be corrected in place. Return them from forward, or name them with "
                "logits_fn=lambda module, batch: ... . If they are computed from outputs, leave "
                "correct=False and call callback.correct(logits) on what the module, or logits_fn, "
                "gives."
            )
        return self.outlets

    def state_dict(self) -> State:
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        state.update(
            estimate=None if self.estimate is None else self.estimate.state_dict(),
            outlets={name: asdict(form) for name, form in self.outlets.items()},
        )
        return stamp("LabelShiftCallback", FORMAT_VERSION, state)

    def load_state_dict(self, state: State) -> None:
        state = unstamp("LabelShiftCallback", FORMAT_VERSION, state)
        vars(self).update(state, rows_are_current=False)  # rows are not saved
        if state["estimate"] is not None:
            self.estimate = Estimate.from_state_dict(state["estimate"])
        self.outlets = {name: _form(form) for name, form in state["outlets"].items()}


def _form(state: dict[str, Any]) -> ScoreForm:
    return ScoreForm(**{**state, "path": tuple(state["path"])})
