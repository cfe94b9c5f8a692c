"""`adapt`: a trained model and two loaders."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import labelshift_torch as ls
from labelshift_torch.engine import aligning
from labelshift_torch.engine.mix_search import MOST_ROUNDS

from .changed_inputs import (
    CHANGED,
    CLEAN,
    LABELS,
    NETWORKS,
    VAL,
    accuracy,
    best_accuracy,
    images,
    trained,
)
from .helpers import SHIFTED, Counted, assert_close, loader, network, rows

pytestmark = pytest.mark.filterwarnings("ignore:labelshift_torch. the target is not")


def adapted_to(target=CHANGED, model=None, val=None, **settings):
    val = loader(*VAL, batch_size=300) if val is None else val
    target = DataLoader(target, 200) if isinstance(target, torch.Tensor) else target
    return ls.adapt(trained() if model is None else model, val, target, **settings)


def assert_undone(adapted, log_probs=None, network=None):
    assert adapted.estimate.verdict == "input_shift"
    assert_close(adapted.estimate.target_prior, SHIFTED, 0.05)
    log_probs = adapted(CHANGED) if log_probs is None else log_probs
    assert accuracy(log_probs) > best_accuracy(network or trained()) - 0.02


@pytest.fixture(scope="module")
def adapted():
    return adapted_to()


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_changed_camera_is_undone_and_the_model_is_untouched(kind):
    model = copy.deepcopy(trained(kind)).train()
    stream = torch.get_rng_state()
    adapted = adapted_to(model=model)
    assert torch.equal(stream, torch.get_rng_state())
    with torch.no_grad():  # where torch takes its fused transformer path
        assert_undone(adapted, network=trained(kind))
    assert accuracy(trained(kind)(CHANGED)) < accuracy(adapted(CHANGED)) - 0.05
    assert all(part.training for part in model.modules())
    assert not any(part.training for part in adapted.modules())
    assert torch.equal(model.eval()(CHANGED), trained(kind)(CHANGED))


def test_unchanged_inputs_take_one_pass_and_give_the_answer_from_logits():
    val, target = Counted([VAL]), Counted(list(CLEAN.split(200)))
    adapted, model = adapted_to(target, val=val), trained()
    found = ls.estimate(model(VAL[0]), VAL[1], model(CLEAN))
    assert adapted.maps is None and len(val.passes) == len(target.passes) == 1
    assert_close(adapted.estimate.target_prior, found.target_prior, 1e-4)
    assert_close(adapted(CLEAN), found.correct(model(CLEAN)), 1e-3)


def test_it_is_a_plain_module_whose_rows_are_independent(adapted):
    from safetensors.torch import load, save

    expected = adapted(CHANGED)
    assert_close(expected.exp().sum(1), torch.ones(800))
    assert_close(adapted(CHANGED[7:8]), expected[7:8], 1e-4)
    rows = {"args": (({0: torch.export.Dim("rows")},))}
    exported = torch.export.export(adapted, (CHANGED[:5],), dynamic_shapes=rows, strict=False)
    assert_close(exported.module()(CHANGED), expected, 1e-4)
    twin = copy.deepcopy(adapted)
    for buffer in twin.maps.buffers():
        buffer.fill_(1)
    assert not torch.allclose(twin(CHANGED), expected) and torch.equal(adapted(CHANGED), expected)
    twin.load_state_dict(load(save(adapted.state_dict())))
    torch.save(twin, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(twin(CHANGED), expected)
    assert twin.estimate.report() == adapted.estimate.report()
    assert_close(twin.double()(CHANGED.double()), expected, 1e-3)


@pytest.mark.parametrize("form", ["list", "iterators", "small batches", "with ids"])
def test_a_sorted_target_in_any_form(form):
    val, target = None, list(CHANGED.split(100))
    if form == "iterators":
        val, target = iter(loader(*VAL)), iter(target)
    elif form == "small batches":
        target = DataLoader(CHANGED, 7)
    elif form == "with ids":
        target = [{"id": ["a"] * 100, "image": batch} for batch in target]
    assert_undone(adapted_to(target, val=val))


def test_the_maps_are_fitted_on_a_bounded_sample(monkeypatch):
    for name, count in (("SOURCE_ROWS", 300), ("TARGET_ROWS", 100), ("FINAL_ROWS", 400)):
        monkeypatch.setattr(aligning, name, count)
    model, read = copy.deepcopy(trained()), []
    model[0].register_forward_hook(lambda _, inputs, output: read.append(len(output)))
    adapted = adapted_to(model=model, val=loader(*VAL, batch_size=50))
    assert sum(read) <= 50 + 900 + 800 + 300 + (MOST_ROUNDS + 1) * 100 + 400
    assert_close(adapted.estimate.target_prior, SHIFTED, 0.1)


@pytest.mark.parametrize("spread", [4.0, 1.0])
@pytest.mark.parametrize("offset", [[-2.0, 3.0, 0.0, 0.0], [-3.0, 0.0, 4.0, 1.0]])
def test_an_offset_in_a_table_is_undone_or_else_widens_the_intervals(offset, spread):
    """The classes' shapes tell an offset from a new mix only where they lie apart."""
    x, y = rows(600, SHIFTED, 3, spread)
    x = 0.5 * x + torch.tensor(offset)
    adapted = adapted_to(x, network(), [rows(600, seed=2, spread=spread)])
    low, high = adapted.estimate.interval()
    assert (low <= torch.tensor(SHIFTED)).all() and (torch.tensor(SHIFTED) <= high).all()
    if spread > 1:
        assert (high - low).max() < 0.4
        assert_close(adapted.estimate.target_prior, SHIFTED, 0.05)
    assert (adapted(x).argmax(1) == y).sum() > (network()(x).argmax(1) == y).sum()


def test_a_long_list_of_batches_is_read_again_only_in_part(monkeypatch):
    monkeypatch.setattr(aligning, "FINAL_ROWS", 400)
    adapted = adapted_to(list(CHANGED.split(100)))
    assert adapted.estimate.num_target == 400
    assert_close(adapted.estimate.target_prior, SHIFTED, 0.07)


class Wrapper(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.network, self.finish = copy.deepcopy(trained()), finish

    def forward(self, x):
        return self.finish(self.network(x))


@pytest.mark.parametrize(
    "finish", [lambda z: z.softmax(1), lambda z: {"features": z[:, :2], "logits": z}]
)
def test_any_output_becomes_log_probabilities(finish):
    assert_undone(adapted_to(model=Wrapper(finish)))


def test_logits_that_are_no_output_of_the_model_are_asked_for_by_batch():
    adapted = adapted_to(logits_fn=lambda model, batch: 2 * model(batch[0]))
    assert_undone(adapted, adapted([CHANGED]))


def test_one_logit_a_row_becomes_two_columns():
    model = Wrapper(lambda z: z[:, :1] - z[:, 1:].logsumexp(1, keepdim=True))
    adapted = adapted_to(model=model, val=loader(VAL[0], (VAL[1] == 0).float()))
    assert_close(adapted.estimate.target_prior, [0.3, 0.7], 0.05)
    assert adapted(CHANGED).shape == (800, 2)


def test_a_compiled_model_is_served_with_its_maps():
    model = torch.compile(copy.deepcopy(trained()), backend="eager")
    model(CHANGED)
    assert_undone(adapted_to(model=model))


def test_pixels_keep_their_layout():
    def pixels(prior, seed):
        generator = torch.Generator().manual_seed(seed)
        y = torch.multinomial(torch.tensor(prior), 200 * 16, True, generator=generator)
        x = 2 * torch.eye(3)[y] + torch.randn(len(y), 3, generator=generator)
        return x.view(200, 4, 4, 3).movedim(-1, 1), y.view(200, 4, 4)

    model, (x, y) = nn.Conv2d(3, 3, 1, bias=False), pixels([0.2, 0.3, 0.5], 1)
    nn.init.dirac_(model.weight)
    changed = x * torch.tensor([3.0, 1.0, 0.4])[:, None, None]
    log_probs = adapted_to(changed, model, loader(*pixels([0.2, 0.3, 0.5], 0)))(changed)
    assert_close(log_probs.exp().sum(1), torch.ones(200, 4, 4))
    assert (log_probs.argmax(1) == y).float().mean() > (x.argmax(1) == y).float().mean() - 0.01


@pytest.mark.parametrize("way", ["target_labels", "labelled_target"])
def test_a_few_labels_show_what_no_output_can(way):
    x, y = images(800, SHIFTED, seed=4)
    y = y.where(y != 0, 2)  # the first class's images now mean the third
    chosen = torch.arange(800) % 5 == 0
    given = y.where(chosen, -1) if way == "target_labels" else iter(loader(x[chosen], y[chosen]))
    found = adapted_to(x, **{way: given}).estimate
    assert_close(found.target_prior, [0, 0.2, 0.8], 0.07)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": len}, "model must be a torch.nn.Module"),
        ({"target": "folder"}, "target_loader must be a loader"),
        ({"target": []}, "no rows in the target"),
        ({"val": DataLoader(VAL[0], 300)}, "No labels were found"),
        ({"target_labels": LABELS[:-1]}, "799 entries for 800 target rows"),
        ({"labelled_target": DataLoader(CLEAN, 300)}, "labelled_target must have labels"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        adapted_to(**settings)


def test_a_hugging_face_model_with_padding():
    transformers = pytest.importorskip("transformers")
    names = dict(enumerate("abc"))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=20, intermediate_size=16, id2label=names, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config)
    model.bert.embeddings.token_type_embeddings.weight.data *= 0.5
    labels, mask = torch.arange(300) % 3, torch.arange(8) < torch.randint(4, 9, (300, 1))
    ids = labels[:, None] + torch.randint(1, 6, (300, 8))
    target = {"input_ids": ids * mask, "token_type_ids": mask.long(), "attention_mask": mask}
    val = {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}
    val["token_type_ids"] = torch.zeros_like(ids)
    adapted = ls.adapt(model, [val], [target])
    assert adapted.estimate.class_names == ["a", "b", "c"] and adapted.maps is not None
    other_padding = {**target, "input_ids": target["input_ids"].where(mask, 19)}
    assert_close(ls.adapt(model, [val], [other_padding])(**target), adapted(**target), 1e-3)
