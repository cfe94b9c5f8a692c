"""Files of every released format version, kept in tests/stored, must go on opening whole."""

import json

import numpy as np
import pytest
import torch

import labelshift_torch as ls

from .stored.cases import STORED, results_of

LOGITS = [[1.0, 0.0, -1.0], [-2.0, 0.5, 0.0]]


def loaded(name):
    return torch.load(STORED / name, weights_only=True)


def estimate_results():
    found = ls.Estimate.load(STORED / "estimate-1.pt")
    return [found.weights, found.safe_weights, *found.interval(), *found.correct(LOGITS)]


def statistics_results():
    statistics = ls.ShiftStatistics.from_state_dict(loaded("statistics-1.pt"))
    return [*statistics.confusion, statistics.estimate().weights]


def tracker_results():
    tracker = ls.PriorTracker.load(STORED / "tracker-1.pt")
    return [tracker.target_prior, *tracker.correct(LOGITS)]


def callback_results():
    callback = ls.LabelShiftCallback()
    callback.load_state_dict(loaded("callback-1.pt"))
    return [callback.weights, callback.estimate.target_prior, *callback.correct(LOGITS)]


RESULTS = [estimate_results, statistics_results, tracker_results, callback_results]


@pytest.mark.parametrize("results", RESULTS)
def test_version_1_gives_what_it_gave_when_saved(results):
    expected = json.loads((STORED / "results.json").read_text())[results.__name__]
    torch.testing.assert_close(torch.stack(results()), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("version-*/*.pt")), ids=lambda path: str(path.relative_to(STORED))
)
def test_every_kind_of_file_opens_whole_and_resumes(path):
    expected = json.loads((path.parent / "results.json").read_text())[path.name]
    found = results_of(path)
    for name, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-9, err_msg=name)
        else:
            assert found[name] == value, name
