import pickle

import numpy as np
import pytest
import torch

import labelshift_torch as ls
from labelshift_torch.core.storage import atomic_path
from labelshift_torch.results import arrays

from ..synthetic import shifted


@pytest.mark.parametrize("method", ["bbse", "auto"])
def test_a_saved_estimate_opens_whole(method, tmp_path, device):
    val, labels, target = (torch.tensor(x, device=device) for x in shifted().arrays)
    found = ls.estimate(val, labels, target, method, class_names=["a", "é", "c"])
    found.save(tmp_path / "estimate.pt")
    loaded = ls.Estimate.load(tmp_path / "estimate.pt", device)
    assert loaded.report(0.8) == found.report(0.8)
    assert loaded.error_bound() == found.error_bound()
    for name in ("weights", "safe_weights", "confusion"):
        assert torch.equal(getattr(loaded, name), getattr(found, name))
    assert torch.equal(loaded.correct(target), found.correct(target))
    assert (tmp_path / "estimate.pt").stat().st_size < 10_000  # no rows


def test_foreign_newer_and_pickled_files_are_refused(tmp_path):
    state, path = ls.estimate(*shifted().arrays).state_dict(), tmp_path / "file"
    with pytest.raises(ValueError, match="Upgrade"):
        ls.Estimate.from_state_dict({**state, "version": 99})
    with pytest.raises(ValueError, match="expected a saved Estimate"):
        ls.Estimate.from_state_dict(ls.ShiftStatistics(2).state_dict())
    for content in (pickle.dumps(np.zeros(2), 2), b"", b"some text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not saved by labelshift_torch"):
            ls.Estimate.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("copied", [600, 10**6])
def test_overwriting_the_inputs_never_changes_an_answer(monkeypatch, copied):
    monkeypatch.setattr(arrays, "COPIED_VALUES", {"source": copied, "target": copied})
    val, labels, target, _ = shifted()
    expected, found = (ls.estimate(val, labels, target, "bbse") for _ in range(2))
    corrected, report = expected.correct([[1.0, 0, -1]]), expected.report()
    val[:], labels[:], target[:] = np.nan, 0, np.nan
    assert torch.equal(found.correct([[1.0, 0, -1]]), corrected)
    assert found.report() == report
    assert len(found.evidence.source) == min(1500, copied // 3)


def test_relative_to_keeps_the_mix_and_moves_the_weights():
    found = ls.estimate(*shifted().arrays)
    moved = found.relative_to([1, 1, 2])
    assert torch.equal(moved.target_prior, found.target_prior)
    torch.testing.assert_close(moved.weights, found.target_prior / torch.tensor([0.25, 0.25, 0.5]))
    with pytest.raises(ValueError, match=r"train_prior is 0 for classes \[2\]"):
        found.relative_to([1, 1, 0])


def test_recalibration_absorbs_what_a_model_has_learned_of_the_weights():
    val, labels, target, _ = shifted(rows=6000)
    found, statistics = ls.estimate(val, labels, target), ls.ShiftStatistics(3, keep_rows=True)
    learned = found.weights.log().numpy()
    statistics.update_source(val + learned, labels)
    again = found.recalibrated(statistics).correct(target + learned)
    assert (again.exp() - found.correct(target).exp()).abs().mean() < 0.005


def test_safe_weights_stay_near_one_without_a_shift_and_follow_a_real_one():
    problem = shifted([0.02] * 50, 300, 3000)
    found = ls.estimate(*problem.arrays, "bbse", train_prior=[0.02] * 50)
    assert (found.safe_weights - 1).abs().max() < 0.15 < 0.5 < (found.weights - 1).abs().max()
    found = ls.estimate(*shifted([0.51] + [0.01] * 49, 300, 3000, separation=3).arrays, "bbse")
    assert found.safe_weights[0] == pytest.approx(25.5, rel=0.3)
    assert found.safe_weights @ found.source_prior == pytest.approx(1)
