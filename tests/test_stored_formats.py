"""Files of every released format version, kept in tests/stored, must go on opening whole."""

import json
from pathlib import Path

import pytest
import torch

import labelshift_torch as ls

STORED = Path(__file__).parent / "stored"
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
