"""Where nothing explains the target, the answer says less."""

import json

import numpy as np
import pytest
import torch

import labelshift_torch as ls
from labelshift_torch.alignment.fallback import explain_rejected
from labelshift_torch.alignment.scoring import Scorer
from labelshift_torch.cli import main
from labelshift_torch.core.rows import Rows
from labelshift_torch.core.samples import evenly
from labelshift_torch.diagnostics.shift_tests import ShiftTest
from labelshift_torch.plots import new_figure

from .world import SKEWED, accuracy, changed, mix_error, rows, with_new_class

VAL = rows(2000, separation=1.5)
CLEAN, LABELS = rows(2000, seed=1, separation=1.5)


@pytest.mark.parametrize("method", ["auto", "bbse"])
@pytest.mark.parametrize("share", [0.1, 0.4])
def test_a_new_class_does_no_harm(method, share):
    target, known = with_new_class(CLEAN, share), slice(int(share * len(CLEAN)), None)
    found = ls.estimate(*VAL, target, method)
    assert found.verdict == "unexplained" and found.trust < 0.5
    before = accuracy(target[known], LABELS[known])
    assert accuracy(found.correct(target)[known], LABELS[known]) > before - 0.005
    assert (found.safe_weights - 1).abs().max() < 0.15
    low, high = found.interval()
    assert ((low < 0.2) & (high > 0.2)).all()


def test_the_doubt_shows_in_the_report_the_plot_and_the_json(tmp_path, capsys):

    target = with_new_class(CLEAN, 0.4)
    found = ls.estimate(*VAL, target)
    assert "Nothing fits well" in " ".join(found.report().split())
    ax = ls.plot_mix(found, ax=new_figure().gca())
    assert "does not explain" in ax.get_title("right") and ax.patches[-1].get_hatch()
    np.savez(tmp_path / "val.npz", logits=VAL[0], labels=VAL[1])
    np.savez(tmp_path / "target.npz", logits=target)
    files = "--validation", str(tmp_path / "val.npz"), "--target", str(tmp_path / "target.npz")
    main(["estimate", *files, "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["verdict"] == "unexplained" and printed["trust"] < 0.5


def test_rows_of_top_scores_fall_back_too():
    even = (1 / 300,) * 300
    val, (clean, _) = rows(3000, even, 0, 3.5), rows(3000, even, 1, 3.5)
    target = changed(clean)
    found = ls.estimate(*val, target)
    assert found.verdict == "unexplained"
    calibrated = found.corrector(shifted=False)(target)
    assert (found.correct(target).exp() - calibrated.exp()).abs().max() < 0.01
    assert (found.safe_weights - 1).abs().max() < 0.1


ODD_TARGETS = {
    "one row over and over": lambda z: z[:1].expand(500, -1),
    "a dead model": torch.zeros_like,
    "far too sharp": lambda z: z * 1000,
    "exact zeros": lambda z: changed(z).where(z > -1, -torch.inf).index_fill(1, torch.tensor(0), 0),
}


@pytest.mark.parametrize("odd", ODD_TARGETS.values(), ids=ODD_TARGETS)
def test_degenerate_targets_get_a_finite_and_cautious_answer(odd):
    target = odd(CLEAN[:500])
    found = ls.estimate(*VAL, target)
    assert found.label_shift_test.rejects
    assert found.correct(target).exp().isfinite().all() and found.safe_weights.min() > 0.3
    assert mix_error(found.target_prior, LABELS) < 0.45


def test_a_large_source_keeps_every_row_of_its_rare_classes():
    labels = torch.arange(3).repeat_interleave(torch.tensor([5000, 7, 300]))
    kept = evenly(Rows(torch.zeros(len(labels), 3), 3, labels=labels), 207, seed=0)
    assert kept.labels.bincount().tolist() == [100, 7, 100]


def test_a_small_misfit_leaves_most_of_a_large_shift():
    clean, labels = rows(4000, SKEWED, 1)
    found = ls.estimate(*rows(4000), with_new_class(clean, 0.04))
    assert found.label_shift_test.rejects
    assert mix_error(found.safe_weights * found.source_prior, labels) < 0.1


def test_a_narrow_rejection_that_rests_on_few_validation_rows_changes_little():
    val = rows(200, (0.9, 0.05, 0.05))
    clean, labels = rows(2000, (0.1, 0.0, 0.9), 1)
    findings = ls.estimate(*val, clean).findings
    evidence, alarm = findings.evidence, ShiftTest(1e-3, 4.0, 1.5, 200, 2000)
    scorer, plain = Scorer(evidence, findings.calibration), findings._plain_explanation
    found = explain_rejected(scorer, evidence.source, evidence.target, plain, alarm)
    assert found.trust > 0.9 and mix_error(found.estimate, labels) < 0.04
