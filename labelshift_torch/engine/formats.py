"""How the engine's and the callbacks' state is stored."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from ..core.storage import Format, Record, State, moved
from ..tracing.isolation import fingerprint, same_fingerprint
from ..tracing.score_form import ScoreForm

REWEIGHTER = Format("Reweighter", 1)

_FORM = Record("path", "class_dim", "num_classes", "inputs")
_NOTES = Record("validations", "validation_owed", "is_pinned", "parameters", "buffers", "target")


def _callback_from_version_1(state: State) -> State:
    """It had one flat record, and neither validation rows nor a note of the buffers."""
    same = (
        "estimate",
        "weights",
        "history",
        "train_prior",
        "untrained",
        "label_counts",
        "applied_weights",
    )
    engine = {key: state[key] for key in same} | {
        "balancing": 0.0,
        "validation_rows": None,
        "maps": None,
        "unaligned": None,
        "readiness": 1.0,
        "skills": [1.0],
    }
    if state["held"]:  # it then corrected for the source's mix
        estimate = engine["estimate"] = moved(state["estimate"], "cpu")
        source = estimate["source_prior"][estimate["counts"] > 0]
        estimate["findings"]["posterior"]["rows_mix"] = source / source.sum()
    notes = {key: state[key] for key in ("validations", "validation_owed", "target", "outlets")}
    notes |= {"parameters": state["model"], "buffers": None, "is_pinned": False}
    return {"reweighter": REWEIGHTER.write(engine), "notes": notes}


CALLBACK = Format("LabelShiftCallback", 2, {1: _callback_from_version_1})


@dataclass
class Notes:
    """What a callback knows beside its engine: which model and target the estimate is for."""

    validations: int = 0
    validation_owed: bool = False  # saved between a training batch and the validation after it
    is_pinned: bool = False  # whether the user named the target
    parameters: Tensor | None = None  # fingerprints
    buffers: Tensor | None = None
    target: list[float] = field(default_factory=list)  # its signature
    outlets: dict[str, ScoreForm] = field(default_factory=dict)

    def note_model(self, module: nn.Module) -> None:
        self.parameters, self.buffers = (
            fingerprint(module.parameters()),
            fingerprint(module.buffers()),
        )

    def is_of(self, module: nn.Module) -> bool:
        return (
            self.parameters is not None
            and same_fingerprint(fingerprint(module.parameters()), self.parameters)
            and (
                self.buffers is None
                or same_fingerprint(fingerprint(module.buffers()), self.buffers)
            )
        )

    def state_dict(self) -> State:
        outlets = {name: _FORM.write(form) for name, form in self.outlets.items()}
        return {**_NOTES.write(self), "outlets": outlets}

    @classmethod
    def from_state_dict(cls, state: State) -> "Notes":
        outlets = {
            ".".join(key for key in name.split(".") if key != "_orig_mod"): ScoreForm(
                **{**_FORM.read(form), "path": tuple(form["path"])}
            )
            for name, form in state["outlets"].items()
        }
        return cls(**_NOTES.read(state), outlets=outlets)
