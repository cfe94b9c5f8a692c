from pathlib import Path

import pytest

from labelshift_torch.cli import main
from labelshift_torch.experiments.config import build_trainer, dump_study, read_study

SHIPPED = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_resolve_and_read_back(path, tmp_path):
    study = read_study(path)
    assert Path(study.output) == Path("results", path.stem)
    (tmp_path / "resolved.yaml").write_text(dump_study(study))
    assert read_study(tmp_path / "resolved.yaml") == study


def test_overrides_reach_nested_keys_lists_and_the_trainer(study):
    stopping = "{class_path: EarlyStopping, init_args: {monitor: val_loss}}"
    changed = study(
        "--train.epochs=7",
        "--module.rate",
        "0.1",
        "--estimators+",
        "bbse-hard",
        "--trainer.callbacks+",
        stopping,
    )
    assert (changed.train.epochs, changed.finetune.epochs) == (7, 2)
    assert changed.module["init_args"]["rate"] == 0.1
    assert changed.estimators == ["bbse-hard"]
    assert build_trainer(changed.trainer, 7).early_stopping_callback.monitor == "val_loss"


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("train.epoch_count", "3", "epoch_count"),
        ("train.epochs", "many", "train.epochs"),
        ("finetune.epochs", "0", "finetune.epochs"),
        ("finetune.learning_rate", "0.1", "finetune.init_args"),
        ("finetune.init_args", "{speed: 1}", "speed"),
        ("finetune.augment", "true", "augment"),
        ("data.name", "cifar11", "data.name"),
        ("corrections", "[reweighed]", "reweighed"),
        ("estimators", "[bbse, best]", "best"),
        ("seeds", "[1, 1]", "seeds"),
        ("target", "[{kind: tweak-one, values: [0.5, 1.5]}]", "target: rho"),
        ("target", "[{kind: tweak-one, values: [0.5], label: 3}]", "target: label"),
        ("target", "[{kind: tweak-one, rho: 0.5}]", "rho"),
        ("source", "[{kind: dirichlet}]", "source: dirichlet needs values"),
        ("trainer.accelerator", "abacus", "abacus"),
        ("trainer.devices", "2", "trainer.devices"),
        ("trainer.max_epochs", "2", "max_epochs"),
        ("module", "tests.experiments.own.Missing", "Missing"),
        ("module.classes", "4", "4 logits a row"),
    ],
)
def test_a_wrong_setting_is_named_before_any_training(config, capsys, key, value, named):
    assert main(["run", str(config), f"--{key}", value]) == 1
    assert named in capsys.readouterr().err
    assert not (config.parent / "out").exists()


@pytest.mark.parametrize(
    ("line", "named"),
    [("seedz: 4", "seedz"), ("data: {nmae: mnist}", "nmae"), ("a: [", "study.yaml")],
)
def test_a_wrong_line_in_the_file_is_named(config, capsys, line, named):
    config.write_text(config.read_text() + line)
    assert main(["run", str(config)]) == 1
    assert named in capsys.readouterr().err


def test_every_key_can_be_listed(capsys):
    assert main(["run", "--keys"]) == 0
    assert "--finetune.learning_rate" in capsys.readouterr().out
