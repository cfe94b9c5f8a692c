# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel behind `fused`. Only that module imports it, and only for a CUDA tensor."""

import triton
import triton.language as tl


@triton.jit
def softmax_sums(
    logits, order, labels, first, second, probe, rows, width, stride,
    RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program sums a run of rows in label order, and writes only when the label changes."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    start = tl.program_id(0) * RUN
    label = tl.load(labels + start)
    total = tl.zeros([BLOCK], tl.float64)
    squares = tl.zeros([BLOCK], tl.float64)
    for offset in range(RUN):
        place = tl.minimum(start + offset, rows - 1)  # past the end, a row that does not count
        row, own = tl.load(order + place), tl.load(labels + place)
        scores = tl.load(logits + row * stride + columns, inside, -float("inf")).to(tl.float32)
        if own != label:
            tl.atomic_add(first + label * width + columns, total, inside, sem="relaxed")
            tl.atomic_add(second + label * width + columns, squares, inside, sem="relaxed")
            total = tl.zeros([BLOCK], tl.float64)
            squares = tl.zeros([BLOCK], tl.float64)
            label = own
        powers = tl.exp(scores - tl.max(scores))
        mass = tl.sum(powers)
        tl.store(probe + row, mass)
        vector = tl.where(start + offset < rows, powers * (1 / mass), 0.0).to(tl.float64)
        total += vector
        squares += vector * vector
    tl.atomic_add(first + label * width + columns, total, inside, sem="relaxed")
    tl.atomic_add(second + label * width + columns, squares, inside, sem="relaxed")
