"""Train three kinds of classifier on four UCI tables, and save their outputs for the benchmarks.

Nothing in the package was designed or tuned on these. The tables are those of the R packages
mlbench and kernlab; Debian's r-cran-mlbench and r-cran-kernlab put them in /usr/lib/R/site-library.
"""

import argparse
from pathlib import Path

import numpy as np
import rdata
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

LABELS = {"LetterRecognition": "lettr", "Satellite": "classes", "Shuttle": "Class", "spam": "type"}
MODELS = {
    "linear": LogisticRegression(max_iter=1000),
    "mlp": MLPClassifier(random_state=0),
    "boosted": HistGradientBoostingClassifier(random_state=0),
}
LEAST_ROWS = 100  # of a class; three of Shuttle's have too few to draw targets from
TRAINING_SHARE = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="a folder with the two R packages")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for name, label in LABELS.items():
        table = rdata.read_rda(next(args.library.rglob(f"{name}.rda")))[name]
        table = table[table.groupby(label, observed=True)[label].transform("size") >= LEAST_ROWS]
        labels = np.unique(table.pop(label).astype(str), return_inverse=True)[1]
        seen, unseen, seen_labels, truth = train_test_split(
            table.to_numpy(float),
            labels,
            train_size=TRAINING_SHARE,
            random_state=0,
            stratify=labels,
        )
        for kind, model in MODELS.items():
            scores = (
                make_pipeline(StandardScaler(), model).fit(seen, seen_labels).predict_proba(unseen)
            )
            np.savez(
                args.output / f"{name.lower()}-{kind}.npz",
                logits=np.log(np.maximum(scores, 1e-30)),
                labels=truth,
                train_prior=np.bincount(seen_labels) / len(seen_labels),
            )
            print(f"{name} {kind}: {(scores.argmax(1) == truth).mean():.1%}")


if __name__ == "__main__":
    main()
