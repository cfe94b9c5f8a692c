import json

import numpy as np
import pandas as pd
import pytest

import labelshift_torch as ls
from labelshift_torch.cli import main

NAMES = ["café", "dog", "sea bird"]


class Outputs:
    """A model's outputs as tables, and what the library makes of the same arrays."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.labels, target = np.arange(90) % 3, rng.choice(3, 120, p=[0.6, 0.3, 0.1])
        self.val_logits, self.target_logits = (
            (2 * np.eye(3)[y] + rng.normal(size=(len(y), 3))).round(4)
            for y in (self.labels, target)
        )
        self.validation = pd.DataFrame(self.val_logits, columns=NAMES)
        self.validation["label"] = np.array(NAMES)[self.labels]
        self.target = pd.DataFrame(self.target_logits, columns=NAMES)
        self.found = ls.estimate(self.val_logits, self.labels, self.target_logits, method="bbse")
        self.weights = pytest.approx(self.found.weights.tolist(), abs=1e-5)


class Command:
    """`labelshift estimate`, in a folder that holds a clean val.csv and target.csv."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *options, validation="val.csv", target="target.csv"):
        status = main(
            [
                "estimate",
                "--validation",
                validation,
                "--target",
                target,
                "--method",
                "bbse",
                *options,
            ]
        )
        return status, *self.capsys.readouterr()

    def json(self, *options, **files):
        status, out, error = self.run("--json", *options, **files)
        assert status == 0, error
        return json.loads(out)

    def refusal(self, *options, **files):
        status, out, error = self.run(*options, **files)
        assert (status, out, error.count("\n")) == (1, "", 1)
        return error


@pytest.fixture
def outputs():
    return Outputs()


@pytest.fixture
def command(outputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    outputs.validation.to_csv("val.csv", index=False)
    outputs.target.to_csv("target.csv", index=False)
    return Command(capsys)
