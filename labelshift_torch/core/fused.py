"""Softmax and sums in one read of the logits, for very large batches on a CUDA device."""

import logging

import torch
from torch import Tensor

from .sums import Sums

LEAST_VALUES = 2**27  # below this, plain torch is done in a few milliseconds
WIDTHS = range(128, 4097)  # a row must fill a warp, and fit in registers
RUN = 128

_failures: list[str] = []  # once Triton has failed, it is not tried again


def applies(logits: Tensor) -> bool:
    return (
        not _failures
        and logits.is_cuda
        and logits.numel() >= LEAST_VALUES
        and logits.shape[1] in WIDTHS
        and logits.stride(1) == 1
        and logits.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not torch.are_deterministic_algorithms_enabled()  # atomic sums come in any order
        and torch.cuda.get_device_capability(logits.device) >= (8, 0)
    )


def add_logits(
    sums: Sums, logits: Tensor, labels: Tensor | None, mask: Tensor | None
) -> Tensor | None:
    """Add source rows, or target rows if `labels` is None. Returns NaN for each bad row.

    Where Triton is missing or cannot compile, it returns None and has added nothing.
    """
    try:
        return _launch(sums, logits, labels, mask)
    except Exception as error:  # from the import, a C compiler, ptxas or a read-only cache
        _failures.append(repr(error))
        logging.getLogger("labelshift_torch").info("summing without Triton: %r", error)
        return None


def _launch(sums: Sums, logits: Tensor, labels: Tensor | None, mask: Tensor | None) -> Tensor:
    from .fused_kernel import softmax_sums

    rows, width = logits.shape
    first, second, groups = sums.first, sums.second, labels
    if groups is None:  # the target is one group, and its masked rows another
        first, second = first.new_zeros(2, 2, width)
        groups = logits.new_zeros(rows, dtype=torch.long) if mask is None else (~mask).long()
    groups, order = groups.sort()
    probe, block = logits.new_empty(rows, dtype=torch.float32), 1 << (width - 1).bit_length()
    with torch.cuda.device_of(logits):
        softmax_sums[(-(-rows // RUN),)](
            *(logits, order, groups, first, second, probe, rows, width, logits.stride(0)),
            RUN=RUN,
            BLOCK=block,
            num_warps=max(1, block // 512),
        )
    if labels is None:
        sums.target += first[0]
    return probe
