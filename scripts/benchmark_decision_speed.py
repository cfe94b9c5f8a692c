"""`performance` beside NannyML's CBPE, and `prediction_sets` beside MAPIE, on the same rows.

Both sides start from logits. `whole` also counts `estimate`, which the peers have no match for,
and `again` is a later call on the same rows, with the peer fitted already. CBPE gives accuracy, F1,
precision and recall of the target as one chunk. MAPIE uses its quickest score, "lac".
"""

import argparse
import os
import warnings

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from timing import median_seconds, synthetic_outputs

import labelshift_torch as ls

os.environ.update(NML_DISABLE_USAGE_LOGGING="1", NML_DISABLE_USER_ANALYTICS="1")
SIZES = ("2x5000", "10x5000", "100x10000", "10x200000")


class Logits(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its logits."""

    def fit(self, logits, _labels=None):
        self.classes_, self.n_features_in_ = np.arange(logits.shape[1]), logits.shape[1]
        return self

    def predict_proba(self, logits):
        return softmax(logits, 1)

    def predict(self, logits):
        return logits.argmax(1)


def cbpe(val, labels, target):
    import nannyml

    classes = val.shape[1]
    names = {k: f"p{k}" for k in range(classes)}

    def frame(logits):
        table = pd.DataFrame(softmax(logits, 1), columns=list(names.values()))
        return table.assign(predicted=logits.argmax(1))

    estimator = nannyml.CBPE(
        metrics=["accuracy", "f1", "precision", "recall"],
        y_pred="predicted",
        y_pred_proba=names if classes > 2 else "p1",
        y_true="label",
        problem_type="classification_" + ("multiclass" if classes > 2 else "binary"),
        chunk_number=1,
    )
    return estimator.fit(frame(val).assign(label=labels)).estimate(frame(target))


def mapie(val, labels):
    from mapie.classification import SplitConformalClassifier

    return SplitConformalClassifier(Logits().fit(val), 0.9).conformalize(val, labels)


def afresh(found: ls.Estimate) -> ls.Estimate:
    """Forgets what a first call works out after the mix."""
    found.findings.outlook = None
    vars(found.findings).pop("calibration", None)
    return found


def compare(val, labels, target) -> dict[str, tuple[float, float]]:
    found, fitted = ls.estimate(val, labels, target), mapie(val, labels)
    theirs = median_seconds(lambda: cbpe(val, labels, target), 1)
    their_sets = median_seconds(lambda: mapie(val, labels).predict_set(target))
    pairs = {
        "performance": (lambda: afresh(found).performance(), theirs),
        "performance, whole": (lambda: ls.estimate(val, labels, target).performance(), theirs),
        "sets": (lambda: afresh(found).prediction_sets(target), their_sets),
        "sets, whole": (
            lambda: ls.estimate(val, labels, target).prediction_sets(target),
            their_sets,
        ),
        "sets, again": (
            lambda: found.prediction_sets(target),
            median_seconds(lambda: fitted.predict_set(target)),
        ),
    }
    return {name: (median_seconds(ours), peer) for name, (ours, peer) in pairs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="CLASSESxROWS")
    warnings.simplefilter("ignore")
    for size in parser.parse_args().sizes:
        arrays = (part.numpy() for part in synthetic_outputs(*map(int, size.split("x"))))
        for name, (ours, peer) in compare(*arrays).items():
            print(f"{size:12}{name:20}{ours * 1e3:9.1f} ms{peer * 1e3:10.1f} ms{peer / ours:7.1f}×")


if __name__ == "__main__":
    main()
