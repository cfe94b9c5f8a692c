"""Groups, decisions, the page and saved estimates, against the library on the same arrays."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import labelshift_torch as ls
from labelshift_torch.cli import main

from .conftest import NAMES

COSTS = [[0, 1, 1, 0.3], [4, 0, 1, 0.3], [9, 2, 0, 0.3]]
SHUFFLED_COSTS = "true;ask;Dog;sea bird;café\ndog;0,3;0;1;4\nsea bird;0,3;2;0;9\ncafé;0,3;1;1;0\n"


def apply(capsys, *options, target="new.csv", corrected="new-out.csv"):
    status = main(["apply", "e.pt", "--target", target, "--corrected", corrected, *options])
    return status, *capsys.readouterr()


def test_each_group_is_estimated_and_corrected_as_by_the_library(command, outputs):
    # Like a score in its values, and with an empty cell in every tenth row.
    sites = np.where(np.arange(120) % 10, np.repeat([1.5, -0.5, 2.0], 40), np.nan)
    outputs.target.assign(site=sites).to_csv("target.csv", index=False)
    arrays = outputs.val_logits, outputs.labels, outputs.target_logits
    found = ls.estimate(*arrays, method="bbse", groups=sites)
    printed = command.json("--by", "Site", "--corrected", "out.csv")
    assert (printed["classes"], printed["num_pooled"]) == (NAMES, 12)
    assert [group["group"] for group in printed["groups"]] == ["-0.5", "1.5", "2"]
    for group, expected in zip(printed["groups"], found.groups.values(), strict=True):
        assert (group["verdict"], group["num_target"]) == (expected.verdict, 36)
        low = group["intervals"]["target_prior"]["low"]
        assert low == pytest.approx(expected.interval()[0].tolist(), abs=1e-4)
    corrected = found.correct(outputs.target_logits, sites).exp()
    np.testing.assert_allclose(pd.read_csv("out.csv")[NAMES], corrected, atol=1e-4)
    for key, corrected in (("as_is", False), ("corrected", True)):
        recall = found.performance(corrected).recall.tolist()
        assert printed["performance"][key]["recall"] == pytest.approx(recall, abs=1e-4)


@pytest.mark.parametrize("target", ["t.csv", "t.parquet", "t.npz"])
def test_dates_are_named_and_ordered_alike_in_every_format(command, outputs, target):
    days = np.array(["2024-02-01", "NaT", "2023-12-01"] * 40, "datetime64[ns]")
    outputs.target.assign(day=days).to_csv("t.csv", date_format="%Y-%m-%d %H:%M:%S")
    outputs.target.assign(day=days).to_parquet("t.parquet")
    np.savez("t.npz", logits=outputs.target_logits, day=days)
    groups = command.json("--by", "day", target=target)["groups"]
    assert [group["group"] for group in groups] == ["2023-12-01", "2024-02-01"]


def test_group_names_stay_text_in_the_page_the_plot_and_the_sheet(command, outputs):
    outputs.target.assign(site=["<b>$x^$", "=1+1"] * 60).to_csv("target.csv", index=False)
    files = "--report", "r.html", "--plot", "p.svg", "--corrected", "out.csv"
    status, out, _ = command.run("--by", "site", *files)
    page = Path("r.html").read_text()
    assert status == 0 and "=1+1" in out and "=1+1" in Path("p.svg").read_text()
    assert "&lt;b&gt;$x^$" in page and "<b>$" not in page
    assert pd.read_csv("out.csv").site[1] == "'=1+1"


@pytest.mark.parametrize("corrected", ["out.csv", "out.parquet", "out.npz"])
def test_costs_are_matched_by_name_and_sets_name_their_classes(command, outputs, corrected):
    Path("costs.csv").write_text(SHUFFLED_COSTS)
    printed = command.json("--costs", "costs.csv", "--sets", "80%", "--corrected", corrected)
    expected = outputs.found.correct(outputs.target_logits).exp().numpy() @ np.array(COSTS)
    decisions = np.array([*NAMES, "ask"])[expected.argmin(1)].tolist()
    sets = outputs.found.prediction_sets(outputs.target_logits, 0.8).numpy()
    written = {"out.csv": pd.read_csv, "out.parquet": pd.read_parquet}.get(corrected, np.load)
    columns = written(corrected)
    assert columns["decision"].tolist() == decisions
    members = columns["prediction_set"]
    if corrected != "out.npz":
        lists = map(json.loads if corrected == "out.csv" else list, members)
        members = [np.isin(NAMES, each) for each in lists]
    np.testing.assert_array_equal(members, sets)
    assert printed["costs"]["rows"]["ask"] == decisions.count("ask") > 0
    assert printed["costs"]["expected_cost"] == pytest.approx(expected.min(1).mean(), abs=1e-4)
    own = expected[np.arange(120), outputs.target_logits.argmax(1)].mean()
    assert printed["costs"]["expected_cost_as_is"] == pytest.approx(own, abs=1e-4)
    assert printed["prediction_sets"]["mean_size"] == pytest.approx(sets.sum(1).mean())


def test_one_column_of_costs_is_that_of_missing_each_class(command, outputs):
    Path("costs.csv").write_text("class,cost\ndog,3\nsea bird,20\ncafé,1\n")
    counts = outputs.found.decide(outputs.target_logits, [1, 3, 20]).bincount().tolist()
    assert f"{counts[2]} rows to sea bird" in command.run("--costs", "costs.csv")[1]


@pytest.mark.parametrize("inputs", ["logits", "probabilities"])
def test_each_group_gets_the_cut_that_meets_the_aim_there(command, inputs):
    rng = np.random.default_rng(0)
    for name, shares in (("val.csv", [0.5]), ("target.csv", [0.1, 0.6])):
        site = np.repeat(shares, 1000)
        label = (rng.random(len(site)) < site).astype(int)
        logit = 3 * (rng.normal(size=len(site)) + 3 * label - 1.5)
        scores = {"logit_0": 1 - logit / 2, "logit_1": 1 + logit / 2}
        scores = scores if inputs == "logits" else {"score": 1 / (1 + np.exp(-logit))}
        pd.DataFrame(scores | {"label": label, "site": site}).to_csv(name, index=False)
    options = "--inputs", inputs, "--by", "site", "--precision", "0.9", "--corrected", "out.csv"
    threshold = command.json(*options)["threshold"]
    flagged = pd.read_csv("out.csv").query("flagged")
    assert flagged.groupby("site").label.mean().tolist() == pytest.approx([0.9, 0.9], abs=0.05)
    assert threshold["groups"]["0.1"]["cut"] > threshold["groups"]["0.6"]["cut"]
    assert threshold["flagged"] == len(flagged)


def test_the_order_of_scores_chooses_the_flagged_class(command, outputs):
    outputs.validation.query("label != 'dog'").to_csv("val.csv", index=False)
    for order in (["café", "sea bird"], ["sea bird", "café"]):
        assert command.json("--recall", "0.9", "--scores", *order)["threshold"]["class"] == order[1]


@pytest.mark.parametrize(
    ("options", "costs", "cause"),
    [
        ("--by site", "", "no column 'site' for --by"),
        ("--by empty", "", "'empty', named by --by, is empty"),
        ("--recall 0.9", "", "for two classes, and there are 3"),
        ("--each-class", "", "needs a level"),
        ("--report val.csv/r.html", "", "val.csv/r.html"),
        ("--save e.json", "", "must end in .pt"),
        ("--costs c.csv --corrected c.csv", SHUFFLED_COSTS, "would overwrite an input"),
        ("--costs c.csv", SHUFFLED_COSTS.replace("Dog", "dgo"), "header must name each of"),
        ("--costs c.csv", SHUFFLED_COSTS.replace("dog", "fox"), "got 'fox'"),
        ("--costs c.csv", SHUFFLED_COSTS.replace(";9", ";"), "c.csv, row 3"),
        ("--costs c.csv", SHUFFLED_COSTS.replace(";9", ";inf"), "must be finite"),
    ],
)
def test_a_bad_request_names_its_cause(command, outputs, options, costs, cause):
    outputs.target.assign(empty="").to_csv("target.csv", index=False)
    Path("c.csv").write_text(costs)
    assert cause in command.refusal(*options.split())


def test_a_saved_estimate_treats_new_rows_as_the_first_run_did(command, outputs, capsys):
    columns = dict(zip(NAMES, "cab", strict=True))
    target = outputs.target.rename(columns=columns).assign(site=[7, 8] * 60)
    outputs.validation.rename(columns=columns).to_csv("val.csv", index=False)
    target.to_csv("target.csv", index=False)
    Path("costs.csv").write_text(SHUFFLED_COSTS)
    options = "--by", "site", "--costs", "costs.csv", "--sets", "0.9", "--each-class"
    named = "--scores", *"cab", "--classes", *NAMES
    first = command.json(*options, *named, "--save", "e.pt", "--corrected", "out.csv")
    target.iloc[:, ::-1].to_csv("new.csv", index=False)
    again = json.loads(apply(capsys, *options, "--json")[1])
    assert again["costs"]["rows"] == first["costs"]["rows"]
    pd.testing.assert_frame_equal(pd.read_csv("new-out.csv"), pd.read_csv("out.csv"))
    target.assign(site=[7, 9] * 60).to_csv("new.csv", index=False)
    assert "60 rows take the pooled mix" in apply(capsys, "--by", "site")[1]
    target.loc[50, "a"] = np.inf
    target.to_csv("new.csv", index=False)
    assert "new.csv, row 52: this row holds NaN or infinity" in apply(capsys)[2]


def test_an_estimate_saved_by_the_library_reads_one_score(command, outputs, capsys):
    logit = outputs.val_logits[:, 1] - 1
    found = ls.estimate(logit, outputs.labels == 1, logit, "bbse", class_names=["ham", "spam"])
    found.save("e.pt")
    pd.DataFrame({"logit_spam": logit, "age": 40.5}).to_csv("new.csv", index=False)
    assert apply(capsys)[0] == 0
    expected = found.correct(logit).exp()[:, 1]
    np.testing.assert_allclose(pd.read_csv("new-out.csv").spam, expected, atol=1e-6)
    for other in ("logit_ham", "logit_fraud"):
        pd.DataFrame({other: logit}).to_csv("new.csv", index=False)
        assert "has no scores for" in apply(capsys)[2]
    pd.DataFrame({"logit_spam": 1 / (1 + np.exp(-logit))}).to_csv("new.csv", index=False)
    assert "was made from logits" in apply(capsys)[2]
