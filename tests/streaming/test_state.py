import copy
import io

import pytest
import torch

import labelshift_torch as ls

from .world import World

MODES = ["adaptive", "window", "decay", "sgd"]
SIZES = [1, 10, 3, 100, 17, 5000, 2, 40]


def values_held(tracker):
    def count(part):
        if isinstance(part, dict):
            return sum(map(count, part.values()))
        return part.numel() if isinstance(part, torch.Tensor) else 1

    return count(tracker.state_dict())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stop", [0, 3, 6])
def test_a_resumed_tracker_is_bit_identical(mode, stop, tmp_path):
    world = World()
    unbroken = ls.PriorTracker(*world.rows(500), mode=mode)
    batches = world.logits(sum(SIZES), [0.7, 0.1, 0.1, 0.1]).split(SIZES)
    for batch in batches[:stop]:
        unbroken.update(batch)
    unbroken.save(tmp_path / "tracker.pt")
    state, twin = unbroken.state_dict(), copy.deepcopy(unbroken)
    for batch in batches[stop:]:
        unbroken.update(batch)
    loaded = ls.PriorTracker.load(tmp_path / "tracker.pt")
    for resumed in (loaded, ls.PriorTracker.from_state_dict(state), twin):
        for batch in batches[stop:]:
            resumed.update(batch)
        assert torch.equal(resumed.target_prior, unbroken.target_prior)
        assert torch.equal(resumed.correct(batches[1]), unbroken.correct(batches[1]))
        assert resumed.alarm_row == unbroken.alarm_row is not None


def test_other_formats_are_refused():
    state = ls.PriorTracker(*World().rows(100)).state_dict()
    with pytest.raises(ValueError, match="format version 99"):
        ls.PriorTracker.from_state_dict({**state, "version": 99})
    with pytest.raises(ValueError, match="expected a saved PriorTracker"):
        ls.PriorTracker.from_state_dict(ls.ShiftStatistics(4).state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_memory_does_not_grow(mode):
    world = World()
    tracker = ls.PriorTracker(*world.rows(500), mode=mode)
    tracker.update(world.logits(1))
    early = values_held(tracker)
    tracker.update(world.logits(50_000))
    assert values_held(tracker) == early


def test_ten_thousand_classes_need_no_square_matrix():
    world = World(10_000, gap=6.0)
    tracker = ls.PriorTracker(*world.rows(1500))
    tracker.update(world.logits(20))
    assert values_held(tracker) < 100 * 10_000
    assert tracker.target_prior.sum() == pytest.approx(1)


@pytest.mark.parametrize("mode", MODES)
def test_an_update_reads_no_value_on_the_host(mode):
    """Meta tensors have no values, so anything that would wait for a GPU fails on them."""
    tracker = ls.PriorTracker(*World().rows(200, [1, 1, 1, 0]), mode=mode).to("meta")
    for rows in (1, 40):
        tracker.update(torch.empty(rows, 4, device="meta"))
    if mode in ("adaptive", "sgd"):
        assert tracker.correct(torch.empty(5, 4, device="meta")).shape == (5, 4)
    assert tracker.rows_seen == 41


@pytest.mark.parametrize("mode", MODES)
def test_autocast_inference_mode_and_gradients_change_nothing(mode, device):
    world = World()
    val, stream = [part.to(device) for part in world.rows(500)], world.logits(300).to(device)
    plain = ls.PriorTracker(*val, mode=mode)
    plain.update(stream)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        wrapped = ls.PriorTracker(*val, mode=mode)
        wrapped.update(stream.clone())
        assert torch.allclose(wrapped.target_prior, plain.target_prior, atol=1e-6)
    wrapped.update(stream.requires_grad_())
    assert not wrapped.target_prior.requires_grad
    assert wrapped.target_prior.device == device
    torch.save(wrapped.state_dict(), io.BytesIO())


def test_results_are_copies():
    world = World()
    tracker = ls.PriorTracker(*world.rows(200), mode="sgd")
    tracker.target_prior.zero_()
    tracker.source_prior.zero_()
    assert torch.allclose(tracker.weights, torch.ones(4).double())


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("classes", [4, 300])
def test_a_gpu_gives_the_cpus_answer_without_synchronising(mode, classes):
    world = World(classes, gap=4.0)
    on_cpu = ls.PriorTracker(*world.rows(3000), mode=mode)
    on_gpu = copy.deepcopy(on_cpu).to("cuda")
    stream = world.logits(sum(SIZES), world.any_mix(2))
    batches = stream.cuda().split(SIZES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            on_gpu.update(batch)
            if mode in ("adaptive", "sgd"):
                on_gpu.correct(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for batch in stream.split(SIZES):
        on_cpu.update(batch)
    assert torch.allclose(on_gpu.target_prior.cpu(), on_cpu.target_prior, atol=1e-4)
    assert on_gpu.alarm == on_cpu.alarm


@pytest.mark.cuda
@pytest.mark.parametrize("mode", MODES)
def test_on_a_gpu_a_bad_row_is_left_out_and_named_by_the_next_read(mode):
    world = World()
    tracker = ls.PriorTracker(*world.rows(2000), mode=mode).to("cuda")
    stream = world.logits(5000, [0.7, 0.1, 0.1, 0.1]).cuda()
    stream[4990] = torch.nan
    for batch in stream.split(100):
        tracker.update(batch)
    with pytest.raises(ValueError, match="row 4990 of the stream"):
        _ = tracker.target_prior
    assert abs(tracker.target_prior[0] - 0.7) < 0.06
    assert tracker.correct(stream).isnan().any(1).nonzero().tolist() == [[4990]]
