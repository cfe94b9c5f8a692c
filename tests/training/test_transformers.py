"""The callback in a real transformers.Trainer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional as F

import labelshift_torch as ls

from .helpers import SHIFTED, TARGET, assert_close, parameters, rows
from .test_ddp import TORCHRUN
from .transformers_program import new_trainer, records, results, with_callback


class Recorder(transformers.TrainerCallback):
    def __init__(self, callback):
        self.callback, self.weights = callback, []

    def on_step_begin(self, *args, **kwargs):
        self.weights.append(self.callback.weights.float())


def by_hand(weights, smoothing):
    class ByHand(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels").flatten()
            logits = model(**inputs).logits.reshape(-1, 3)[labels >= 0]
            labels = labels[labels >= 0]
            losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
            return (weights[self.state.global_step][labels] * losses).mean()

    return ByHand


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("sequence", {}),
        ("sequence", {"label_smoothing_factor": 0.1, "eval_strategy": "epoch"}),
        ("sequence", {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        (
            "sequence",
            {"torch_compile": True, "torch_compile_backend": "eager", "num_train_epochs": 1},
        ),
        ("token", {"eval_strategy": "epoch"}),
        ("token", {"label_smoothing_factor": 0.1}),
        ("image", {}),
    ],
    ids=str,
)
def test_training_equals_weighting_by_hand(task, options, tmp_path):
    trainer, callback = with_callback(task, tmp_path, {"shrink": False, "check": "off"}, **options)
    trainer.add_callback(recorder := Recorder(callback))
    trainer.train()
    assert_close(callback.estimate.target_prior, SHIFTED, 0.06)
    assert (callback.estimate.num_source, callback.estimate.num_target) == (300, 400)
    kind = by_hand(recorder.weights, options.get("label_smoothing_factor", 0))
    twin = new_trainer(
        task,
        tmp_path,
        kind,
        **{**options, "eval_strategy": "no", "torch_compile": False, "torch_compile_backend": None},
    )
    twin.train()
    assert_close(parameters(trainer.model), parameters(twin.model), 1e-4)
    assert sum("label_shift/weight_max" in entry for entry in trainer.state.log_history) == len(
        callback.history
    )


@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_resuming_equals_an_unbroken_run(strategy, tmp_path):
    options = {
        "eval_strategy": strategy,
        "save_strategy": "steps" if strategy == "no" else "epoch",
        "save_steps": 8,
    }
    whole, unbroken = with_callback("sequence", tmp_path, **options)
    whole.train()
    resumed, callback = with_callback("sequence", tmp_path / "other", **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    assert_close(callback.history, unbroken.history)
    assert_close(parameters(resumed.model), parameters(whole.model))


def test_predictions_are_corrected_for_their_own_mix(tmp_path):
    trainer = new_trainer("sequence", tmp_path)
    data = records("sequence", rows(400, SHIFTED[::-1])[1], labelled=False)
    raw = trainer.predict(data).predictions
    trainer.add_callback(callback := ls.TransformersCallback(trainer, reweight=False, correct=True))
    assert_close(trainer.predict(data).predictions, callback.correct(raw), 1e-3)
    assert_close(callback.estimate.target_prior, SHIFTED[::-1], 0.01)
    trainer.remove_callback(callback)
    assert_close(trainer.predict(data).predictions, raw)


def test_another_evaluation_set_is_no_source(tmp_path):
    trainer, callback = with_callback("sequence", tmp_path)
    assert trainer.evaluate()["eval_label_shift/weight_max"] > 1.9
    trainer.evaluate(records("sequence", TARGET[1]))
    assert callback.estimate.num_source == 300


def test_two_processes_equal_one(tmp_path):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        *TORCHRUN,
        "--nproc-per-node=2",
        "-m",
        f"{__package__}.transformers_program",
        str(tmp_path),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    alone = results(tmp_path, 1)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, atol=1e-3, rtol=0)


def test_changed_images_are_aligned_for_predict(tmp_path):
    def images(rows, gain=1.0, offset=0.0):
        # The class lies in the channels' means, where an offset looks like a new mix.
        pixels = gain * rows[0][:, :, None, None].expand(-1, -1, 2, 2) + offset
        return [{"pixel_values": x, "labels": y} for x, y in zip(pixels, rows[1], strict=True)]

    trainer, clean = new_trainer("image", tmp_path), rows(600, SHIFTED, 3, spread=4)
    trainer.eval_dataset = images(rows(600, seed=2, spread=4))
    predicted = []
    for target in (images(clean), images(clean, 0.5, -2.0)):
        callback = ls.TransformersCallback(trainer, target, "auto", False, True)
        trainer.add_callback(callback)
        predicted.append(trainer.predict(target).predictions.argmax(1))
        trainer.remove_callback(callback)
    assert callback.estimate.verdict == "input_shift"
    assert_close(callback.estimate.target_prior, SHIFTED, 0.05)
    assert (predicted[0] == predicted[1]).mean() > 0.9
