"""What the stored files hold, and the results that each must go on giving.

With a release first on the path, `python tests/stored/cases.py VERSION` writes its files.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import torch

import labelshift_torch as ls

STORED = Path(__file__).parent
ESTIMATES = {
    "auto": (3, {"class_names": ["cat", "dog", "émeu"], "train_prior": [5, 3, 2]}),
    "top-k": (260, {"method": "mlls"}),
    "bbse": (4, {"method": "bbse"}),
    "features": (3, {"method": "mmd", "inputs": "features"}),
}
STATISTICS = {
    "rows": (3, {"method": ls.MLLS(calibration="temperature"), "seed": 3}),
    "top-k": (2001, {"method": "mlls"}),
    "hard": (3, {"method": ls.RLLS(alpha=0.02), "hard": True, "keep_rows": True}),
}
MODES = ("adaptive", "window", "decay", "sgd")


def draw(classes, rows, seed):
    """Logits and labels. Odd seeds favour class 0, and a fourth class never has a row."""
    rng = np.random.RandomState(seed)  # the one generator whose stream NumPy never changes
    labels = np.arange(rows) % (3 if classes == 4 else classes)
    labels[: seed % 2 * rows // 3] = 0
    logits = rng.standard_normal((rows, classes))
    logits[np.arange(rows), labels] += 2 if classes < 5 else 4
    return 2 * logits, labels


def estimate_results(found):
    names = ("method", "inputs", "class_names", "num_source", "num_target", "converged")
    names += ("unestimated", "lookalikes", "condition_number", "source_prior", "target_prior")
    results = {name: getattr(found, name) for name in (*names, "weights", "safe_weights")}
    for name in ("shift_test", "label_shift_test"):
        test = getattr(found, name)
        results[name] = test and [test.p_value, test.statistic, test.distance, test.num_target]
    results["intervals"] = torch.stack([*found.interval(), *found.interval(0.8, "weights")])
    results["error_bound"] = found.error_bound()
    results["table"] = re.findall(r".*% to .* to [\d.inf]+$", found.report(), re.MULTILINE)
    if found.inputs != "features":
        results["correct"] = found.correct(draw(len(found.weights), 2, 5)[0])
    return results


def statistics_results(statistics):
    statistics.update_target(draw(statistics.num_classes, 10, 3)[0])
    evidence = statistics.source_evidence(None)
    return {
        "estimator": repr(statistics.estimator).split("(")[0],
        "rows": [statistics.source_count, statistics.target_count],
        "counts": evidence.counts,
        "kept": [
            float(rows.dense().double().mean()) for rows in (evidence.source, evidence.target)
        ],
        "labels": evidence.source.labels,
        "bbse": statistics.estimate("bbse").weights if statistics.num_classes < 5 else None,
        "hard": statistics.hard_confusion if statistics.plan.hard else None,
    }


def tracker_results(tracker):
    before = tracker.target_prior
    for batch in np.split(draw(3, 300, 3)[0], 10):
        tracker.update(batch)
    return {
        "mixes": torch.stack([tracker.source_prior, before, tracker.target_prior]),
        "rows": [tracker.rows_seen, tracker.alarm_row],
        "correct": tracker.correct(draw(3, 2, 5)[0]),
    }


def results_of(path):
    if path.name.startswith("estimate"):
        results = estimate_results(ls.Estimate.load(path))
    elif path.name.startswith("tracker"):
        results = tracker_results(ls.PriorTracker.load(path))
    else:
        state = torch.load(path, weights_only=True)
        results = statistics_results(ls.ShiftStatistics.from_state_dict(state))
    # The first few classes stand for all, which keeps the record short.
    return {k: v[..., :5].tolist() if torch.is_tensor(v) else v for k, v in results.items()}


def write(folder):
    folder.mkdir(exist_ok=True)
    for name, (classes, options) in ESTIMATES.items():
        rows = max(150, 3 * classes)
        found = ls.estimate(*draw(classes, rows, 0), draw(classes, rows, 1)[0], **options)
        state = found.state_dict()
        if classes > 100:  # half a megabyte, which the smaller cases cover
            state["findings"].update(confusion=None, geometry=None)
        torch.save(state, folder / f"estimate-{name}.pt")
    for name, (classes, options) in STATISTICS.items():
        statistics = ls.ShiftStatistics(classes, **options)
        statistics.update_source(*draw(classes, 30, 0), np.arange(30) % 7 > 0)
        statistics.update_target(draw(classes, 20, 1)[0])
        torch.save(statistics.state_dict(), folder / f"statistics-{name}.pt")
    for mode in MODES:
        memory = None if mode == "adaptive" else 40
        tracker = ls.PriorTracker(*draw(3, 900, 0), mode=mode, memory=memory)
        tracker.update(draw(3, 70, 1)[0])
        tracker.save(folder / f"tracker-{mode}.pt")
    results = {path.name: results_of(path) for path in sorted(folder.glob("*.pt"))}
    (folder / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write(STORED / f"version-{sys.argv[1]}")
