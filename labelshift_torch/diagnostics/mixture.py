"""A test of whether the target is any mixture of the source classes.

The mean probabilities f fix the mix, so they always fit. Further features g must then fit too.
Take from g the multiple of f that has the same class means: what is left, r, has mean 0 in every
class, and so in every mixture. The test is on r's mean over the target.
"""

import torch
from torch import Tensor

from ..core.least_squares import match_moments
from ..core.rows import Rows
from .features import class_sums, confidence, distinct_target_rows, pooled, squashed, whitener
from .samples import class_counts, random_order

MOST_GROUPS = 128
COMPONENTS = 10
OPT = dict(prior=1.0, bias=1.0, allow=1.0, tw=0.5, ridge=1e-3, per=1, comp=10)


def mixture_test(source: Rows, target: Rows, seed: int) -> tuple[float, float]:
    """The p-value, and the χ² statistic over its degrees of freedom."""
    assert source.labels is not None
    labels, groups = source.labels, None
    width = min(MOST_GROUPS, max(len(source) // OPT["per"], 2))
    if source.num_classes > width and len(target) > 1:
        order = random_order(len(target), seed, labels.device)
        guide, target = (target[half] for half in order.tensor_split(2))
        groups = _groups(source, guide, width)
        labels = groups[labels]
    rows, n = pooled(source, target), len(source)
    probs = rows.values.exp()
    extra = squashed(torch.cat([confidence(rows, probs), _components(rows, seed)], 1))
    if groups is not None:
        probs = class_sums(rows, probs, groups, probs.new_ones(len(groups)), width)
    elif rows.classes is not None:
        return 1.0, 0.0
    counts = class_counts(Rows(probs[:n], probs.shape[1], None, labels))
    known = counts > 0
    probs = probs.double()
    missing = probs[:, ~known].sum(1)
    if not known.all():
        extra = torch.cat([extra, missing[:, None]], 1)
        probs, labels, counts = probs[:, known], (known.cumsum(0) - 1)[labels], counts[known]
    allowed = min(1.0, 5 * int((~known).sum()) / n / (float(missing[n:].mean()) + 1e-12))
    distinct = distinct_target_rows(rows, n)

    def by_class(x):
        return x.new_zeros(len(counts), x.shape[1]).index_add_(0, labels, x[:n]) / counts[:, None]

    M, G = by_class(probs), by_class(extra)
    mu = probs[n:].mean(0)
    p = counts / n
    scale = (probs.var(0, correction=0) + 1e-3 / len(p)).rsqrt()
    q = match_moments((M * p[:, None] * scale).mT[None], (mu * scale)[None], p[None]).weights[0] * p
    q = q.clamp(min=0)
    qv = 0.9 * q + 0.1 * (mu + 1e-9) / (mu + 1e-9).sum()
    lam = OPT["prior"] * (q + 1 / len(p)) ** 2
    w = (qv**2 / (counts * (counts - 1).clamp(min=1)))[labels]
    fs, gs = probs[:n] - M[labels], extra[:n] - G[labels]
    ft, gt = probs[n:] - mu, extra[n:] - extra[n:].mean(0)
    Mc, Gc = M - q @ M, G - q @ G
    wn = w + (qv / counts)[labels] / distinct
    ff = (Mc.mT * lam) @ Mc + (fs.mT * wn) @ fs
    fg = (Mc.mT * lam) @ Gc + (fs.mT * wn) @ gs
    ff = ff + torch.eye(len(p)).to(ff) * (1e-6 * ff.diagonal().mean() + 1e-12)
    sol = torch.linalg.solve(ff, torch.cat([fg, Mc.mT * lam], 1))
    A, P = sol.split([fg.shape[1], len(p)], 1)
    R = Gc - Mc @ A
    rs, rt = gs - fs @ A, gt - ft @ A
    T = extra[n:].mean(0) - q @ G - (mu - q @ M) @ A
    own = torch.linalg.vecdot(fs, P.mT[labels])
    bias = ((q / (counts * (counts - 1).clamp(min=1)))[labels] * own) @ rs
    post = probs[n:] * (qv / (p @ M + 1e-12)) + 1e-30
    omega = (post @ (qv / counts)) / post.sum(1)
    omega = omega / omega.sum()
    single = (qv**2)[counts == 1].sum()
    total = (qv**2 / counts).sum()
    St = (rt.mT * omega) @ rt
    V = rt.mT @ rt / len(rt) / distinct + (R.mT * lam) @ R
    V = V + OPT["tw"] * total * St + (1 - OPT["tw"]) * ((rs.mT * w) @ rs + single * St)
    stray = allowed * missing[n:] @ (rt + T) / len(rt)
    V = V + OPT["allow"] * bias.outer(bias) + stray.outer(stray)
    T = T - OPT["bias"] * bias
    W = whitener(V, OPT["ridge"])
    stat = (T @ W).square().sum()
    df = (W * (V @ W)).sum().clamp(min=1)
    return float(torch.special.gammaincc(df / 2, stat / 2)), float(stat / df)


def _components(rows: Rows, seed: int) -> Tensor:
    if rows.classes is not None:
        return rows.values[:, :0]
    logits = rows.values - rows.values.mean(1, keepdim=True)
    logits -= logits.mean(0)
    axes = torch.linalg.eigh((logits.mT @ logits).double()).eigenvectors
    return logits @ axes[:, -min(OPT["comp"], rows.num_classes - 1) :].float()


def _groups(source: Rows, guide: Rows, width: int) -> Tensor:
    shares = guide.column_sums(guide.values.exp(), guide.values.new_ones(len(guide))).double()
    shares = shares / shares.sum()
    counts = class_counts(source) + 0.5
    prior = counts / counts.sum()
    order = (shares / prior).argsort(descending=True, stable=True)
    mass = ((shares + prior) / 2)[order]
    place = ((mass.cumsum(0) - mass / 2) * width).long().clamp(max=width - 1)
    return torch.empty_like(place).scatter_(0, order, place)
