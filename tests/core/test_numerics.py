import pytest
import torch

from labelshift_torch.core.numerics import top_two


@pytest.mark.parametrize("classes", [2, 5, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_top_two_is_topk_with_ties_too(classes, dtype):
    table = torch.randn(400, classes, generator=torch.Generator().manual_seed(0), dtype=dtype)
    table[:200] = table[:200].round()
    table[::7, 0] = -1e4
    assert torch.equal(torch.stack(top_two(table), 1), table.topk(2).values)
