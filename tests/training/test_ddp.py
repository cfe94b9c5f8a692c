"""Real processes over gloo give the one-process answer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .ddp_program import run_cases
from .helpers import TARGET, Classifier, assert_close, fit, new_callback

PROGRAM = f"{__package__}.ddp_program"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def alone():
    return run_cases()[1]


@pytest.mark.parametrize(
    ("ranks", "launcher"),
    [(2, [*TORCHRUN, "--nproc-per-node=2"]), (3, [])],
    ids=["torchrun", "own"],
)
def test_ranks_agree_with_one_process(ranks, launcher, alone, tmp_path):
    root = str(Path(__file__).parents[2])
    environment = {**os.environ, "PYTHONPATH": root, "OMP_NUM_THREADS": "1"}
    for name in ("MASTER_PORT", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"):
        environment.pop(name, None)
    command = [sys.executable, *launcher, "-m", PROGRAM, str(ranks), str(tmp_path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    assert alone["21 rows"][1].tolist() == [21, 211]
    assert alone["time first"][1].tolist() == [95, 210]
    for ours in results:
        for name in alone.keys() - {"trained", "aligned"}:
            torch.testing.assert_close(
                ours[name], alone[name], atol=1e-5, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
            )
        torch.testing.assert_close(ours["trained"][:3], results[0]["trained"][:3], atol=0, rtol=0)
        assert ours["trained"][3] < 1e-4
        torch.testing.assert_close(ours["aligned"], results[0]["aligned"], atol=0, rtol=0)
        torch.testing.assert_close(ours["aligned"][:3], alone["aligned"][:3], atol=0.1, rtol=0)
        assert ours["aligned"][3] > 0.9


def test_the_estimate_returns_from_spawned_workers():
    reference, callback, model = new_callback(), new_callback(), Classifier(lr=0)
    fit(Classifier(lr=0), reference)
    fit(model, callback, strategy="ddp_spawn", devices=1)
    assert_close(callback.history, reference.history)
    assert_close(callback.correct(model(TARGET[0])), reference.correct(model(TARGET[0])), 1e-3)
