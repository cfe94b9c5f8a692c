"""`labelshift demo`: the callback on handwritten digits, with nothing to download."""

from pathlib import Path
from typing import Any

from ..plots import new_figure, plot_mix, save_figure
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
TITLES = {
    "unweighted": "before fine-tuning",
    "extra-epochs": "fine-tuned without weights",
    "reweighted": "fine-tuned with LabelShiftCallback",
    "true-weights": "fine-tuned with the true weights",
}


def demo_outcomes(seed: int) -> dict[str, Outcome]:
    bench = Bench(STUDY, load_data(STUDY), seed, Shift())
    base = bench.fit(STUDY.train)
    models = {"extra-epochs": bench.fit(STUDY.finetune, base)}
    return {
        name: run_trial(bench, models.get(name, base), SHIFT, name, STUDY.methods(name)[0])
        for name in TITLES
    }


def run_demo(seed: int, plot: Path) -> None:
    print(
        "Training an MLP on scikit-learn's digits. To make the task hard enough for the class\n"
        f"mix to matter, pixels (0 to 1) get noise of deviation {STUDY.data.noise}. One digit "
        f"makes up {SHIFT.value:.0%}\nof the target, whose labels the callback never sees.\n",
        flush=True,
    )
    outcomes = demo_outcomes(seed)
    reweighted = outcomes["reweighted"]
    found, truth = reweighted.estimate, reweighted.true_mix
    assert found is not None
    print(f"{'digit':16}" + "".join(f"{name:>6}" for name in found.class_names))
    mixes: dict[str, Any] = {
        "source": found.source_prior,
        "target, true": truth,
        "estimated": found.target_prior,
    }
    for name, mix in mixes.items():
        print(f"{name:16}" + "".join(f"{share:6.2f}" for share in mix.tolist()))
    print("\nTarget accuracy, on images that neither training nor the estimate saw:")
    for name, title in TITLES.items():
        print(f"  {title:36}{outcomes[name].accuracy:6.1%}")

    figure = new_figure(11, 4)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    plot_mix(found, truth, left, level=None)  # intervals assume that no two rows share an image
    accuracies = [100 * outcomes[name].accuracy for name in TITLES]
    bars = right.barh(
        list(TITLES.values()), accuracies, color=["#a6a6a6", "#a6a6a6", "#0072b2", "#009e73"]
    )
    right.bar_label(bars, fmt="%.1f", padding=2)
    right.set(xlabel="target accuracy, %", xlim=(0, 100))
    right.invert_yaxis()
    save_figure(figure, plot)
    print(f"\nSaved {plot}")
