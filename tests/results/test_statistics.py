import io

import numpy as np
import pytest
import torch
from scipy.special import softmax

import labelshift_torch as ls
from labelshift_torch.core import fused
from labelshift_torch.core.rows import Rows, RowSample

from ..synthetic import METHODS, shifted


def collected(val, labels, target, batch, **options):
    statistics = ls.ShiftStatistics(val.shape[1], **options)
    for start in range(0, len(val), batch):
        statistics.update_source(val[start : start + batch], labels[start : start + batch])
    for start in range(0, len(target), batch):
        statistics.update_target(target[start : start + batch])
    return statistics


@pytest.mark.parametrize("classes", [3, 70])
@pytest.mark.parametrize("batch", [1, 77, 5000])
def test_sums_equal_numpys(classes, batch, device):
    val, labels, target, _ = shifted([1 / classes] * classes, 5000 if batch > 1 else 600)
    arrays = (torch.tensor(x, device=device) for x in (val, labels, target))
    found, one_hot = collected(*arrays, batch, hard=True), np.eye(classes)
    soft, hard = (
        p.T @ one_hot[labels] / len(val) for p in (softmax(val, 1), one_hot[val.argmax(1)])
    )
    np.testing.assert_allclose(found.confusion.cpu(), soft, atol=1e-14)
    np.testing.assert_allclose(found.hard_confusion.cpu(), hard, atol=1e-14)
    np.testing.assert_allclose(found.target_mean.cpu(), softmax(target, 1).mean(0), atol=1e-14)
    assert found.estimate("bbse-hard").method == "bbse-hard"


@pytest.mark.parametrize("method", METHODS)
def test_shards_merge_to_the_whole_through_a_checkpoint(method):
    val, labels, target = (torch.tensor(x) for x in shifted(rows=701).arrays)
    val, target = val.float(), target.float()
    merged = ls.ShiftStatistics(3, method)
    for part in (slice(0, None, 2), slice(0, 0), slice(1, None, 2)):
        file = io.BytesIO()
        torch.save(
            collected(val[part], labels[part], target[part], 50, method=method).state_dict(), file
        )
        file.seek(0)
        merged.merge(ls.ShiftStatistics.from_state_dict(torch.load(file, weights_only=True)))
    whole = collected(val, labels, target, 701, method=method)
    assert merged.source_count == merged.target_count == 701
    torch.testing.assert_close(merged.confusion, whole.confusion, atol=1e-14, rtol=0)
    torch.testing.assert_close(
        merged.estimate().weights, whole.estimate().weights, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast_lose_nothing_more(dtype, device):
    val, labels, target = (
        torch.tensor(x, device=device) for x in shifted([1 / 40] * 40, 4000).arrays
    )
    val, target = val.to(dtype), target.to(dtype)
    with torch.autocast(device.type, dtype):
        found = collected(val, labels, target, 16).estimate()
    exact = collected(val.double(), labels, target.double(), 4000).estimate()
    torch.testing.assert_close(found.weights, exact.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["bbse", "auto", "mmd"])
def test_masked_rows_do_not_count_whatever_they_hold(method, device):
    val, labels, target = (torch.tensor(x, device=device) for x in shifted().arrays)
    mask = torch.arange(len(val), device=device) % 5 > 0
    expected = ls.estimate(val[mask], labels[mask], target[mask], method).weights
    val[~mask], labels[~mask], target[~mask] = torch.nan, -100, torch.nan
    statistics = ls.ShiftStatistics(3, method)
    statistics.update_source(val, labels, mask)
    statistics.update_target(target, mask)
    torch.testing.assert_close(statistics.estimate().weights, expected)


def test_a_reused_buffer_and_later_updates_change_nothing_earlier():
    val, labels, target = (torch.tensor(x) for x in shifted().arrays)
    statistics, buffer = collected(val, labels, target[:0], 100), torch.empty(100, 3).double()
    for part in target.split(100):
        statistics.update_target(buffer.copy_(part))
    found, expected = statistics.estimate(), ls.estimate(val, labels, target, "bbse")
    statistics.update_source(target, labels)
    assert statistics.source_count == 3000
    torch.testing.assert_close(found.weights, expected.weights)
    torch.testing.assert_close(found.interval(), expected.interval())


def test_updates_in_inference_mode_can_be_continued_outside_it():
    val, labels, target = (torch.tensor(x) for x in shifted(rows=6000).arrays)
    with torch.inference_mode():
        statistics = collected(val, labels, target, 6000, keep_rows=True)
    statistics.update_target(target)
    assert statistics.target_count == 12_000


def test_the_state_of_sums_does_not_grow_with_rows():
    def size(rows):
        file = io.BytesIO()
        torch.save(collected(*shifted(rows=rows).arrays, 500).state_dict(), file)
        return file.tell()

    assert size(60_000) <= size(600) + 64


def test_a_sample_is_bounded_and_uniform():
    sample = RowSample(1000, seed=0)
    for values in torch.arange(50_000.0).split(700):
        sample.add(Rows(values[:, None], 1), values % 2 == 0)
    kept = sample.rows().values[:, 0]
    assert len(kept.unique()) == 1000
    assert (kept % 2 == 0).all()
    assert (kept.histc(5, 0, 50_000) - 200).abs().max() < 50


def test_bad_rows_are_counted_across_batches_and_merges(device):
    val, labels, target = (torch.tensor(x, device=device) for x in shifted().arrays)
    first = collected(val, labels, target, 64)
    labels[700] = 3
    with pytest.raises(ValueError, match=r"row 2200 of the source labels.*0 to 2"):
        first.merge(collected(val, labels, target, 64)).estimate()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.estimate(), "no rows in the source scores"),
        (lambda s: s.update_target([[0.0] * 4]), "each of the 3 classes; got 4"),
        (lambda s: s.update_target(np.zeros((2, 3, 4))), r"Put the classes last"),
        (lambda s: s.update_target([[0, 1, 2], [0]]), "rectangular list"),
        (lambda s: s.update_source([[0.0] * 3], [0, 1]), "each of the 1 rows"),
        (lambda s: s.update_source([[0.0] * 3], [[0, 1, 0]]), "argmax"),
        (lambda s: s.update_source([[0.0] * 3], ["cat"]), "numbers"),
        (lambda s: s.estimate("mlls"), "method='mlls'"),
        (lambda s: s.estimate("em"), "one of 'bbse'"),
        (lambda s: s.merge(ls.ShiftStatistics(4)), "same num_classes"),
        (lambda s: ls.ShiftStatistics(1), "from 2 to"),
        (lambda s: ls.ShiftStatistics(3, inputs="scores"), "inputs must be one of"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ls.ShiftStatistics(3))


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["bbse", "bbse-hard", "auto"])
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_updates_never_wait_for_the_device(method, classes):
    scores, labels = torch.randn(5000, classes).cuda().half(), torch.arange(5000).cuda() % classes
    statistics = ls.ShiftStatistics(classes, method, keep_rows=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows in [5000] * 20 + [16] * 300:
            statistics.update_source(scores[:rows], labels[:rows], labels[:rows] >= 0)
            statistics.update_target(scores[:rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert statistics.source_count == statistics.target_count == 104_800


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernel_equals_plain_torch(dtype):
    generator = torch.Generator("cuda").manual_seed(0)
    logits = (3 * torch.randn(140_001, 1003, generator=generator, device="cuda")).to(dtype)[
        :, :1000
    ]
    labels = torch.randint(1000, (len(logits),), generator=generator, device="cuda")
    mask = labels % 7 > 0
    logits[~mask] = torch.nan
    assert fused.applies(logits)
    whole, pieces = ls.ShiftStatistics(1000), ls.ShiftStatistics(1000)
    for statistics, size in ((whole, len(logits)), (pieces, 50_000)):
        for scores, classes, counted in zip(
            *(x.split(size) for x in (logits, labels, mask)), strict=True
        ):
            statistics.update_source(scores, classes, counted)
            statistics.update_target(scores, counted)
    found, expected = (vars(s.source_evidence(None).soft) for s in (whole, pieces))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, equal_nan=True)
    whole.update_target(logits)
    with pytest.raises(ValueError, match=f"row {len(logits) + (~mask).nonzero()[0].item()} of"):
        whole.estimate()


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("classes", [10, 300])
def test_cuda_equals_the_cpu_with_tf32_and_deterministic_kernels(method, classes, monkeypatch):
    problem = shifted(np.random.default_rng(0).dirichlet([1] * classes), 6000, separation=3.5)
    arrays = [torch.tensor(x) for x in problem.arrays]
    arrays[0], arrays[2] = arrays[0].float(), arrays[2].float()
    expected = ls.estimate(*arrays, method)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("high")
    try:
        found = ls.estimate(*(x.cuda() for x in arrays), method)
        results = found.weights, found.safe_weights, found.report()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(results[0].cpu(), expected.weights, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(results[1].cpu(), expected.safe_weights, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("classes", [3, 300])
def test_rows_that_cannot_enter_a_full_sample_are_skipped_without_changing_it(classes, monkeypatch):
    monkeypatch.setattr("labelshift_torch.results.plan.SAMPLE_ROWS", 20)
    logits = torch.randn(9000, classes, generator=torch.Generator().manual_seed(0))

    def kept():
        statistics = ls.ShiftStatistics(classes, keep_rows=True)
        for part in [*logits.split(4499), *logits[:3].split(1)]:
            statistics.update_source(part, part.argmax(1))
            assert statistics.source_count
        rows = statistics.source_evidence(None).source
        assert torch.equal(rows.dense().argmax(1), rows.labels)
        return rows.values.amax(1).sort().values

    lazily = kept()
    monkeypatch.setattr(RowSample, "highest_key", property(lambda _: 1, lambda *_: None), False)
    torch.testing.assert_close(lazily, kept())
