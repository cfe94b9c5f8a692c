"""Gaussian classes whose logits are exactly calibrated, so the best answers are known."""

import torch

SKEWED = (0.55, 0.25, 0.1, 0.05, 0.05)


def rows(count, mix=(0.2,) * 5, seed=0, separation=2.5):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor(mix), count, True, generator=generator)
    points = torch.randn(count, len(mix), generator=generator, dtype=torch.float64)
    points[torch.arange(count), labels] += separation
    return separation * points, labels


def changed(logits):
    """As by a duller camera that favours the last class."""
    return 0.6 * logits + torch.linspace(-1.5, 1.5, logits.shape[1])


def with_new_class(logits, share):
    """Some rows become a tight cluster that looks like both of the first two classes."""
    logits, count = logits.clone(), int(share * len(logits))
    logits[:count] *= 0.1
    logits[:count, :2] += torch.tensor([9.0, 8.0])
    return logits


def mix_error(mix, labels):
    return float((mix - labels.bincount(minlength=len(mix)) / len(labels)).abs().sum() / 2)


def accuracy(scores, labels):
    return float((scores.argmax(1) == labels).double().mean())


def best_accuracy(clean_logits, labels):
    return accuracy(clean_logits + labels.bincount(minlength=clean_logits.shape[1]).log(), labels)
