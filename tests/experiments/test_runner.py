import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from labelshift_torch.cli import main
from labelshift_torch.experiments.config import read_study
from labelshift_torch.experiments.demo import demo_outcomes
from labelshift_torch.experiments.runner import run_study
from labelshift_torch.experiments.settings import Correction

ROOT = Path(__file__).parents[2]


def cache(config):
    return {path.name: path.stat().st_mtime_ns for path in config.parent.glob("out/cache/[!.]*")}


def scores(table):
    return table[["accuracy", "accuracy_seen", "mix_error"]].fillna(0).to_numpy()


def bayes_accuracy(mix):
    """For the Gaussians of `own.Blobs`, of the rule that knows `mix`, on a target of 80:10:10."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 100_000, p=[0.8, 0.1, 0.1])
    x = np.eye(3)[labels] + rng.normal(size=(len(labels), 3))
    return ((x + np.log(mix)).argmax(1) == labels).mean()


def test_a_whole_study_reaches_the_bayes_accuracy(config, study, capsys, device):
    overrides = [
        "--corrections",
        json.dumps(get_args(Correction)),
        "--trainer.accelerator",
        device.type,
    ]
    assert main(["run", str(config), *overrides]) == 0
    out = config.parent / "out"
    table = pd.read_csv(out / "results.csv")
    means = table.groupby("correction")["accuracy"].agg(["mean", "std", "size"])
    assert set(means["size"]) == {2}
    for name in ("unweighted", "extra-epochs"):
        assert means["mean"][name] == pytest.approx(bayes_accuracy([1, 1, 1]), abs=0.06)
    for name in ("reweighted", "corrected", "adapted", "retrained", "true-weights"):
        assert means["mean"][name] == pytest.approx(bayes_accuracy([8, 1, 1]), abs=0.03)
    assert means["mean"]["commonest"] == pytest.approx(0.8, abs=1e-3)
    assert table["mix_error"].max() < 0.15

    printed = capsys.readouterr()
    assert "16/16" in printed.err
    assert (out / "summary.md").read_text(encoding="utf-8") in printed.out
    assert f"{means['mean']['corrected']:.3f} ± {means['std']['corrected']:.3f}" in printed.out
    assert read_study(out / "config.yaml") == study(*overrides)
    assert "torch" in json.loads((out / "versions.json").read_text())
    assert {path.stem for path in out.glob("figures/*")} == {
        "accuracy-tweak-one",
        "mix-error-tweak-one",
    }


def test_changed_images_reach_only_the_target_and_adapt_undoes_them(tmp_path):
    overrides = ["--seeds=1", "--train.epochs=1", "--data.noise=0", "--train.batch_size=16"]
    overrides += ["--changes=[none, blur]", "--corrections=[unweighted, adapted]"]
    overrides += ["--target=[{kind: tweak-one, values: [0.5]}]"]
    study = read_study(ROOT / "configs/demo.yaml", [*overrides, f"--output={tmp_path}"])
    accuracy = run_study(study).set_index(["change", "correction"])["accuracy"]
    assert accuracy["blur", "unweighted"] < accuracy["none", "unweighted"] - 0.02
    assert accuracy["blur", "adapted"] > accuracy["blur", "unweighted"] + 0.02
    assert "ρ=0.5, blur" in (tmp_path / "summary.md").read_text(encoding="utf-8")


def test_only_what_a_change_touches_is_redone(config, study):
    def added_by(*overrides):
        before = cache(config)
        run_study(study("--seeds=1", "--corrections=[unweighted, true-weights]", *overrides))
        after = cache(config)
        assert before.items() <= after.items()
        return sorted(name.split("-")[0] for name in after.keys() - before.keys())

    everything = ["model", "trial", "trial"]
    assert added_by() == everything
    assert added_by() == []
    assert added_by("--target+", "{kind: knock-out, values: [0.5]}") == ["trial", "trial"]
    assert added_by("--finetune.epochs=1") == ["trial"]
    assert added_by("--data.target_rows=50") == ["trial", "trial"]
    for change in (
        "--train.epochs=1",
        "--module.rate=0.2",
        "--datamodule.rows=300",
        "--trainer.max_steps=5",
    ):
        assert added_by(change) == everything
    assert not list(config.parent.glob("out/figures/*knock-out*"))


def test_a_killed_run_resumes_to_the_same_table(config, study, tmp_path):
    overrides = ["--seeds=3", "--corrections=[reweighted, true-weights]"]
    line = [sys.executable, "-m", "labelshift_torch", "run", config, *overrides]
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while len(cache(config)) < 4 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    finished = cache(config)
    assert len(finished) >= 4
    assert not (tmp_path / "out" / "results.csv").exists()
    resumed = run_study(study(*overrides))
    assert finished.items() <= cache(config).items()
    whole = run_study(study(*overrides, "--output", str(tmp_path / "whole")))
    assert scores(resumed) == pytest.approx(scores(whole))


def test_workers_give_the_one_process_table(config, study, tmp_path):
    line = [sys.executable, "-m", "labelshift_torch", "run", config, "--workers=2"]
    subprocess.run(line, cwd=ROOT, check=True)
    alone = run_study(study("--output", str(tmp_path / "alone")))
    assert scores(pd.read_csv(tmp_path / "out" / "results.csv")) == pytest.approx(
        scores(alone), abs=1e-5
    )


def test_a_long_tailed_source_is_corrected_for_an_even_target(study):
    shifts = [
        "--source=[{kind: long-tail, values: [10]}]",
        "--target=[{kind: long-tail, values: [1]}]",
    ]
    means = run_study(study(*shifts, "--train.epochs=4")).groupby("correction")["accuracy"].mean()
    assert means["corrected"] > means["unweighted"] + 0.05


def test_the_shipped_stream_is_tracked_and_drawn(tmp_path):
    shorter = ["--seeds=1", "--train.epochs=2", "--stream.steps=200", "--stream.period=100"]
    table = run_study(
        read_study(ROOT / "configs/drift.yaml", [*shorter, "--output", str(tmp_path)])
    )
    accuracy = table.pivot(index="target", columns="correction", values="accuracy")
    assert (accuracy["tracked"] > accuracy["unweighted"]).all()
    assert table["mix_error"].max() < 0.2
    assert {path.stem for path in tmp_path.glob("figures/stream*")} == {
        "stream-drift",
        "stream-jumps",
    }


def test_the_demo_prints_and_draws(tmp_path, capsys):
    assert main(["demo", "--plot", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr().out
    assert "with the true weights" in printed
    assert "less contrast (verdict: input_shift)" in printed
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_demos_gain_holds_over_seeds(seed):
    mix, camera = (
        {name: outcome.accuracy for name, outcome in outcomes.items()}
        for outcomes in demo_outcomes(seed).values()
    )
    assert mix["reweighted"] > max(mix["unweighted"], mix["extra-epochs"]) + 0.03
    assert camera["adapted"] > camera["unweighted"] + 0.03


def test_the_example_script_runs_on_a_folder(images, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--folder", str(images)])
    runpy.run_path(str(ROOT / "scripts/cifar10_reweighting.py"), run_name="__main__")
    assert "with LabelShiftCallback  100.0%" in capsys.readouterr().out
