"""Tiny Hugging Face models and data in a known mix; as a program, one rank of two."""

import sys
from pathlib import Path

import torch
import transformers

import labelshift_torch as ls

from .helpers import TARGET, TRAIN, VAL, parameters

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.7}


def new_model(task):
    torch.manual_seed(0)
    if task == "image":
        config = transformers.ViTConfig(
            image_size=2, patch_size=1, num_channels=4, num_labels=3, **SIZES, **QUIET
        )
        return transformers.ViTForImageClassification(config)
    config = transformers.BertConfig(vocab_size=12, num_labels=3, **SIZES, **QUIET)
    model = getattr(transformers, f"BertFor{task.title()}Classification")(config)
    if task == "token":  # as if pretrained: a word's own class outweighs its neighbours
        model.bert.encoder.layer[0].attention.output.dense.weight.data *= 0.01
    return model


def records(task, y, labelled=True):
    """Tokens name the class; for the token task a sentence has four words and padding."""
    if task == "image":
        columns = {
            "pixel_values": torch.eye(4)[y][:, :, None, None].expand(-1, -1, 2, 2),
            "labels": y,
        }
    else:
        y = y.view(-1, 4) if task == "token" else y
        ids = y + 1 if task == "token" else torch.stack([y + 1, y + 4], 1)
        ids = torch.nn.functional.pad(ids, (0, 2))
        labels = torch.nn.functional.pad(y, (0, 2), value=-100) if task == "token" else y
        columns = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    names = list(columns)[: None if labelled else -1]
    return [{name: columns[name][row] for name in names} for row in range(len(y))]


def new_trainer(task, folder, kind=transformers.Trainer, **options):
    usual = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "optim": "sgd",
        "learning_rate": 0.02,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 24,
        "per_device_eval_batch_size": 64,
    }
    arguments = transformers.TrainingArguments(str(folder), **{**usual, **options})
    trainer = kind(
        new_model(task),
        arguments,
        train_dataset=records(task, TRAIN[1]),
        eval_dataset=records(task, VAL[1]),
    )
    trainer.model_accepts_loss_kwargs = False  # these models' losses are means all the same
    return trainer


def with_callback(task, folder, settings=(), **options):
    trainer = new_trainer(task, folder, **options)
    callback = ls.TransformersCallback(
        trainer, **{"target": records(task, TARGET[1], labelled=False), **dict(settings)}
    )
    trainer.add_callback(callback)
    return trainer, callback


def results(folder, ranks):
    options = {
        "per_device_train_batch_size": 24 // ranks,
        "eval_strategy": "epoch",
        "per_device_eval_batch_size": 32,
    }
    trainer, callback = with_callback("sequence", folder, {"correct": True}, **options)
    trainer.train()
    predicted = trainer.predict(records("sequence", TARGET[1], labelled=False)).predictions
    counts = torch.tensor([callback.estimate.num_source, callback.estimate.num_target])
    return [callback.history, counts, parameters(trainer.model), torch.from_numpy(predicted).exp()]


if __name__ == "__main__":
    found = results(sys.argv[1], 2)
    torch.save(found, Path(sys.argv[1], f"{torch.distributed.get_rank()}.pt"))
