"""The error of `bbse` and its finite-sample bound as rows grow, for a badly calibrated classifier.

The classifier has five classes, logits three times too sharp, and class biases from -2 to 2.
"""

import numpy as np

import labelshift_torch as ls

MIX, DRAWS, LEVEL = np.array([0.5, 0.2, 0.15, 0.1, 0.05]), 100, 0.9


def logits(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    features = rng.standard_normal((len(labels), 5)) + 2 * np.eye(5)[labels]
    return 6 * features + np.linspace(-2, 2, 5)


def main() -> None:
    rng = np.random.default_rng(0)
    print(f"{'rows a side':>12}{'error':>9}{'× √rows':>9}{'bound':>9}{'exceeded':>10}")
    for rows in (1000, 10_000, 100_000, 1_000_000):
        labels, results = np.arange(rows) % 5, []
        for _ in range(DRAWS):
            target = logits(rng, rng.choice(5, rows, p=MIX))
            found = ls.estimate(logits(rng, labels), labels, target, "bbse")
            results.append(
                [np.linalg.norm(found.weights.numpy() - 5 * MIX), found.error_bound(LEVEL)]
            )
        errors, bounds = np.transpose(results)
        error, exceeded = errors.mean(), (errors > bounds).mean()
        print(f"{rows:12,}{error:9.4f}{error * rows**0.5:9.2f}{bounds.mean():9.3f}{exceeded:10.0%}")


if __name__ == "__main__":
    main()
