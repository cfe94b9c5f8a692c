import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import labelshift_torch as ls

from ..synthetic import shifted


def test_known_mixes_follow_bayes_rule():
    logits = np.random.default_rng(0).standard_normal((20, 3))
    joint = softmax(logits, 1) * np.array([0.7, 0.3, 0]) / [0.2, 0.3, 0.5]
    found = ls.correct(logits, [20, 30, 50], [0.7, 0.3, 0])
    np.testing.assert_allclose(found.exp(), joint / joint.sum(1, keepdims=True), atol=1e-12)


def test_one_score_a_row_means_two_classes():
    logits = np.array([-2.0, 0.3, np.inf, -np.inf])
    expected = expit(logits + np.log(9))
    np.testing.assert_allclose(ls.correct(logits, [1, 1], [1, 9]).exp()[:, 1], expected)
    found = ls.correct(expit(logits)[:, None], [1, 1], [1, 9], inputs="probabilities")
    np.testing.assert_allclose(found.exp()[:, 1], expected)


def test_a_class_that_the_source_lacks_is_refused():
    with pytest.raises(ValueError, match=r"classes \[1\]"):
        ls.correct([[0.0, -1.0]], [1, 0], [0.5, 0.5])


@pytest.mark.parametrize("method", ["bbse", "mlls", "auto"])
def test_an_estimate_corrects_to_the_true_posterior(method, device):
    bias, mix = np.array([2.0, 0.0, -1.0]), np.array([0.6, 0.3, 0.1])
    problem = shifted(mix, 9000, distort=lambda z: 3 * z + bias)
    val, labels, target = (torch.tensor(x, device=device) for x in problem.arrays)
    found = ls.estimate(val, labels, target, method=method).correct(target)
    truth = softmax((problem.target - bias) / 3 + np.log(mix), 1)
    assert (found.dtype, found.device) == (torch.float64, device)
    assert np.abs(found.exp().cpu().numpy() - truth).mean() < 0.01


def test_the_corrector_exports_for_any_batch_size():
    problem = shifted()
    found, logits = ls.estimate(*problem.arrays), torch.tensor(problem.target).float()
    rows = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(found.corrector(), (logits[:5],), dynamic_shapes=rows).module()
    torch.testing.assert_close(exported(logits).double(), found.correct(logits), atol=1e-4, rtol=0)


def test_the_corrector_saves_with_safetensors_and_holds_no_float64(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    corrector = ls.estimate(*shifted().arrays).corrector()
    safetensors.save_file(corrector.state_dict(), tmp_path / "corrector")
    saved = safetensors.load_file(tmp_path / "corrector")
    torch.testing.assert_close(saved, dict(corrector.state_dict()))
    assert torch.float64 not in {buffer.dtype for buffer in saved.values()}
