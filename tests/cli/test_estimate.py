import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import labelshift_torch as ls
from labelshift_torch.cli import main

from .conftest import NAMES

NPZ = {"validation": "val.npz", "target": "target.npz"}


def test_prints_the_librarys_report(command, outputs):
    arrays = outputs.val_logits, outputs.labels, outputs.target_logits
    found = ls.estimate(*arrays, class_names=NAMES, train_prior=[5, 3, 2])
    status, out, _ = command.run("--method", "auto", "--train-prior", "5", "3", "2")
    assert (status, out) == (0, found.report() + "\n")


def test_json_holds_the_classes_and_mixes(command, outputs):
    result = command.json("--plot", "plots/mix.png")
    assert result["classes"] == NAMES
    for key in ("weights", "target_prior", "source_prior"):
        assert result[key] == pytest.approx(getattr(outputs.found, key).tolist())
    assert Path("plots/mix.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npz_of_several_chunks(command, outputs, save, layout):
    save("val.npz", logits=layout(outputs.val_logits), labels=outputs.labels.astype(np.uint8))
    save("target.npz", logits=layout(outputs.target_logits.repeat(1000, 0)))
    result = command.json(**NPZ)
    assert (result["classes"], result["weights"]) == (["0", "1", "2"], outputs.weights)
    assert result["num_target"] == 120_000


def test_npz_may_name_its_classes(command, outputs):
    np.savez(
        "val.npz", logits=outputs.val_logits, labels=np.array(NAMES)[outputs.labels], classes=NAMES
    )
    outputs.target[NAMES[::-1]].to_csv("target.csv", index=False)
    assert command.json(validation="val.npz")["weights"] == outputs.weights


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": np.arange(4)}, "has no column of scores"),
        ({"logits": np.eye(3) * 3}, "needs an array named 'labels'"),
        ({"logits": np.eye(3) * 3, "labels": [0, 1]}, "'labels' must have shape [3]"),
        ({"logits": np.eye(3) * 3, "labels": [0, 1, 3]}, "row 2: the label is '3'"),
        ({"logits": np.diag([3, np.nan, 3]), "labels": [0, 1, 2]}, "row 1: this row holds NaN"),
        ({"logits": np.eye(3) * 3, "labels": np.array([0, 1, 2], object)}, "pickled objects"),
        ({"logits": np.ones((2, 2, 3))}, "must hold numbers [rows, classes]"),
        ({"logits": np.eye(4) * 3, "labels": [0, 1, 2, 3]}, "has 3 scores a row, but"),
    ],
)
def test_a_wrong_npz_is_refused(command, arrays, cause):
    np.savez("val.npz", **arrays)
    message = command.refusal(validation="val.npz")
    assert "val.npz" in message
    assert cause in message


@pytest.mark.parametrize("name", ["val.npz", "val.parquet", "val.xlsx"])
def test_a_missing_or_foreign_file_is_named(command, name):
    assert f"{name}: no such file" in command.refusal(validation=name)
    Path(name).write_bytes(b"something else")
    assert command.refusal(validation=name).startswith(f"labelshift: {name}: ")


def test_memory_does_not_grow_with_rows(command, outputs):
    peaks = []
    for copies in (2000, 20_000):
        np.savez("target.npz", logits=np.tile(outputs.target_logits, (copies, 1)))
        tracemalloc.start()
        command.json(target="target.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.npz"])
def test_corrected_predictions_carry_the_ids(command, outputs, name):
    target = pd.concat([outputs.target] * 300)  # several chunks
    ids = [f"0{row}" for row in range(len(target))]
    target[NAMES[::-1]].assign(id=ids).to_csv("target.csv", index=False)
    command.json("--corrected", name)
    if name == "out.npz":
        saved = np.load(name)
        table = pd.DataFrame(saved["probabilities"], columns=saved["classes"])
        table = table.assign(id=saved["id"], prediction=saved["classes"][saved["predictions"]])
    else:
        table = pd.read_csv(name, dtype={"id": str}) if name == "out.csv" else pd.read_parquet(name)
    found = ls.estimate(outputs.val_logits, outputs.labels, target.to_numpy(), method="bbse")
    expected = found.correct(target.to_numpy()).exp().numpy()
    assert table["id"].tolist() == ids
    np.testing.assert_allclose(table[NAMES].to_numpy(), expected, atol=1e-5)
    assert table["prediction"].tolist() == [NAMES[index] for index in expected.argmax(1)]


def test_written_text_cannot_run_as_a_formula(command, outputs):
    names = {"café": "=1+1"}
    outputs.validation.rename(columns=names).assign(label=outputs.labels).to_csv(
        "val.csv", index=False
    )
    ids = ["@SUM(A1)", "-2+3", "+cmd", "-5"] * 30
    outputs.target.rename(columns=names).assign(id=ids).to_csv("target.csv", index=False)
    command.json("--corrected", "out.csv")
    table = pd.read_csv("out.csv", dtype=str)
    assert list(table) == ["id", "prediction", "'=1+1", "dog", "sea bird"]
    assert table["id"][:4].tolist() == ["'@SUM(A1)", "'-2+3", "'+cmd", "-5"]
    assert set(table["prediction"]) <= set(table.columns)


def test_an_input_is_never_overwritten(command):
    before = Path("target.csv").read_bytes()
    assert "would overwrite an input" in command.refusal("--corrected", "./target.csv")
    assert Path("target.csv").read_bytes() == before


def test_bad_options_are_named(command):
    assert "'best'" in command.refusal("--method", "best")
    assert "--plot mix.doc" in command.refusal("--plot", "mix.doc")
    assert "--train-prior must hold one share for each" in command.refusal(
        "--train-prior", "1", "2"
    )


@pytest.mark.parametrize("arguments", [[], ["estimate"], ["run"], ["demo"]])
def test_help_imports_nothing_heavy(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "labelshift_torch", *arguments, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: labelshift")
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "lightning", "pyarrow"}


def test_a_missing_extra_gives_the_install_command(command, monkeypatch, capsys):
    for name in ("matplotlib.figure", "jsonargparse"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "labelshift_torch.experiments.config", raising=False)
    assert 'pip install "labelshift-torch[plots]"' in command.refusal("--plot", "mix.png")
    assert main(["run", "study.yaml"]) == 1
    assert 'pip install "labelshift-torch[experiments]"' in capsys.readouterr().err


def test_json_holds_the_intervals_and_tests(command, outputs):
    result = command.json()
    for key, of in (("target_prior", "prior"), ("weights", "weights")):
        low, high = (end.tolist() for end in outputs.found.interval(0.9, of))
        assert result["intervals"][key] == {"low": pytest.approx(low), "high": pytest.approx(high)}
    for key in ("shift_test", "label_shift_test"):
        test = getattr(outputs.found, key)
        assert result[key]["p_value"] == pytest.approx(test.p_value, rel=1e-3)
        assert result[key]["rejects"] is test.rejects


@pytest.mark.parametrize("option", ["--corrected", "--plot"])
def test_an_unwritable_output_is_noticed_before_any_reading(command, option):
    name = "val.csv/out.csv" if option == "--corrected" else "val.csv/out.png"
    assert f"cannot write {name}" in command.refusal(option, name, validation="absent.csv")
