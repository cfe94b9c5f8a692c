"""A classifier on Gaussian classes, whose posterior is known exactly."""

import torch


class World:
    """Row x of class y is `gap` e_y plus noise, so log p(x|y) is gap · x_y. `warp` biases it."""

    def __init__(self, classes=4, gap=2.0, seed=0, warp=False):
        self.classes, self.gap, self.warp = classes, gap, warp
        self.generator = torch.Generator().manual_seed(seed)
        self.even = torch.full((classes,), 1 / classes, dtype=torch.float64)

    def rows(self, count, mix=None, gap=None):
        mix = self.even if mix is None else torch.as_tensor(mix, dtype=torch.float64)
        labels = torch.multinomial(mix, count, True, generator=self.generator)
        x = torch.randn(count, self.classes, generator=self.generator)
        x[torch.arange(count), labels] += self.gap if gap is None else gap
        logits = self.gap * x
        return (2 * logits + torch.linspace(-2, 2, self.classes) if self.warp else logits), labels

    def logits(self, count, mix=None, gap=None):
        return self.rows(count, mix, gap)[0]

    def any_mix(self, power=1):
        """Dirichlet(1), or more peaked for a higher `power`."""
        draws = torch.rand(self.classes, generator=self.generator).double().log().neg() ** power
        return draws / draws.sum()
