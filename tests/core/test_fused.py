"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys

import pytest

import labelshift_torch as ls
from labelshift_torch.core import fused

from ..synthetic import shifted

triton = pytest.importorskip("triton")

INTERPRETED = """
import torch
from labelshift_torch.core import fused
from labelshift_torch.core.sums import Sums

torch.manual_seed(0)
logits, labels = (3 * torch.randn(300, 140))[:, :130], torch.randint(20, (300,))
mask = labels > 2
logits[~mask], labels[~mask] = torch.nan, 130
found, expected = (Sums.zeros(130, logits.device) for _ in range(2))
assert torch.equal(fused.add_logits(found, logits, labels, mask).isfinite(), mask)
fused.add_logits(found, logits, None, mask)
expected.add_target(logits.softmax(1).double(), mask)
expected.add_source(logits.softmax(1).double(), labels)
torch.testing.assert_close(vars(found), vars(expected), rtol=1e-5, atol=0, equal_nan=True)
"""


def test_interpreted_it_equals_plain_torch():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", INTERPRETED], check=True, env=environment)


def test_it_compiles(tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from labelshift_torch.core.fused_kernel import softmax_sums

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*bf16", "*i64", "*i64", "*fp64", "*fp64", "*fp32", *["i32"] * 3, *["constexpr"] * 2]
    signature = dict(zip(softmax_sums.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(softmax_sums, signature, {"RUN": 128, "BLOCK": 1024})
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 2}).asm["cubin"]


def test_an_update_goes_on_where_the_kernel_cannot_be_built(monkeypatch):
    expected = ls.estimate(*shifted().arrays, "bbse")
    monkeypatch.setattr(fused, "applies", lambda logits: True)  # Triton cannot launch on a CPU
    monkeypatch.setattr(fused, "_failures", [])
    found = ls.estimate(*shifted().arrays, "bbse")
    assert fused._failures
    assert (found.num_source, found.weights.tolist()) == (1500, expected.weights.tolist())
