"""`labelshift demo`: a new mix, then a new camera too, on digits that need no download."""

from pathlib import Path
from typing import Any

from ..plots import SOURCE_COLOUR, TARGET_COLOUR, new_figure, plot_mix, save_figure
from .settings import DataSettings, Phase, Shift, Study
from .training import Bench, load_data
from .trials import Outcome, run_trial

STUDY = Study(
    data=DataSettings("digits", noise=0.8, validation_share=0.3, target_rows=2000),
    train=Phase(epochs=6, learning_rate=0.002),
    finetune=Phase(epochs=3, learning_rate=0.001),
    trainer={"accelerator": "cpu"},
)
SHIFT = Shift("tweak-one", 0.6)
SCENES = {"none": "A new mix", "contrast": "A new mix, and a camera with less contrast"}
SHOWN = {"none": "reweighted", "contrast": "adapted"}  # whose estimate is printed and drawn
TRIALS = {
    "none": {
        "unweighted": "before fine-tuning",
        "extra-epochs": "fine-tuned without weights",
        "reweighted": "fine-tuned with LabelShiftCallback",
        "true-weights": "fine-tuned with the true weights",
    },
    "contrast": {
        "unweighted": "the model as it is",
        "corrected": "corrected from its logits alone",
        "adapted": "after adapt, with no training",
    },
}


def demo_outcomes(seed: int) -> dict[str, dict[str, Outcome]]:
    """The outcome of each of `TRIALS`, by change and correction. All start from one model."""
    bench = Bench(STUDY, load_data(STUDY), seed, Shift())
    base = bench.fit(STUDY.train)
    models = {"extra-epochs": bench.fit(STUDY.finetune, base)}
    return {
        change: {
            name: run_trial(
                bench, models.get(name, base), SHIFT, name, STUDY.methods(name)[0], change
            )
            for name in names
        }
        for change, names in TRIALS.items()
    }


def run_demo(seed: int, plot: Path) -> None:
    print(
        "Training an MLP on scikit-learn's digits. To make the task hard enough for the class\n"
        f"mix to matter, pixels (0 to 1) get noise of deviation {STUDY.data.noise}. One digit "
        f"makes up {SHIFT.value:.0%}\nof the target, whose labels are never read. Accuracy is on "
        "images that neither\ntraining nor the estimate saw.",
        flush=True,
    )
    outcomes = demo_outcomes(seed)
    figure = new_figure(11, 7)
    rows = figure.subplots(2, 2, width_ratios=(3, 2))
    for (change, titles), (left, right) in zip(TRIALS.items(), rows, strict=True):
        shown = SHOWN[change]
        found, truth = outcomes[change][shown].estimate, outcomes[change][shown].true_mix
        assert found is not None
        print(f"\n{SCENES[change]} (verdict: {found.verdict})")
        print(f"  {'digit':14}" + "".join(f"{name:>6}" for name in found.class_names))
        mixes: dict[str, Any] = {
            "source": found.source_prior,
            "target, true": truth,
            "estimated": found.target_prior,
        }
        for name, mix in mixes.items():
            print(f"  {name:14}" + "".join(f"{share:6.2f}" for share in mix.tolist()))
        accuracies = {title: outcomes[change][name].accuracy for name, title in titles.items()}
        print("\n  Target accuracy")
        for title, accuracy in accuracies.items():
            print(f"  {title:36}{accuracy:6.1%}")

        plot_mix(found, truth, left, level=None)  # intervals assume that no rows share an image
        left.set_title("", loc="right")  # its caption is about the intervals
        left.set_title(SCENES[change])
        colours = [TARGET_COLOUR if name == shown else SOURCE_COLOUR for name in titles]
        bars = right.barh(list(accuracies), [100 * a for a in accuracies.values()], color=colours)
        right.bar_label(bars, fmt="%.1f", padding=2)
        right.set(xlabel="target accuracy, %", xlim=(0, 100))
        right.invert_yaxis()
    save_figure(figure, plot)
    print(f"\nSaved {plot}")
