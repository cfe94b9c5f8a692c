"""Tables as people save them give the clean result, or one line that says what is wrong."""

import csv
from pathlib import Path
from unicodedata import normalize

import pandas as pd
import pytest
from scipy.special import softmax

import labelshift_torch as ls

from .conftest import NAMES


def plain(table, **options):
    return table.to_csv(index=False, **options)


def excel(table):
    rows = plain(table.rename(columns={"label": "Label"}), sep=";", decimal=",").splitlines()
    empty = ";" * (table.shape[1] - 1)
    return "\ufeff" + "\r\n".join(
        [f"Résultats, 2024{empty}", empty, *rows[:9], empty, "", *rows[9:], empty, ""]
    )


SPELLINGS = {
    "excel": excel,
    "tabs": lambda table: plain(table, sep="\t"),
    "quoted decimal commas": lambda table: plain(table, decimal=",", quoting=csv.QUOTE_ALL),
    "title lines": lambda table: 'Model 3\n"Saved on 1 May,\n2024"\n\n' + plain(table),
    "separator hint": lambda table: "sep=;\n" + plain(table, sep=";"),
    "spaces": lambda table: plain(table).replace(",", " , ") + "  \n",
    "trailing delimiter": lambda table: plain(table).replace("\n", ",\n"),
    "carriage returns": lambda table: plain(table, lineterminator="\r"),
    "decomposed accents": lambda table: normalize("NFD", plain(table)),
    "upper case": lambda table: plain(table).upper(),
    "typeset minus": lambda table: plain(table).replace("-", "−"),
    "exponents": lambda table: plain(table, float_format="%.6E"),
    "pandas index": lambda table: table.to_csv(),
    "file names": lambda table: plain(table.assign(file=[f"{i}.png" for i in table.index])),
    "predictions": lambda table: plain(table.assign(y_pred=table.index % 2)),
    "numeric ids": lambda table: plain(table.assign(Patient_ID=table.index + 1000)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("side", ["validation", "target"])
def test_spellings_give_the_clean_result(command, outputs, spelling, side):
    Path("other.csv").write_bytes(SPELLINGS[spelling](getattr(outputs, side)).encode())
    result = command.json(**{side: "other.csv"})
    assert result["weights"] == outputs.weights
    assert [name.lower() for name in result["classes"]] == NAMES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_asked_for_and_then_read(command, outputs, encoding):
    Path("val.csv").write_bytes(excel(outputs.validation)[1:].encode(encoding))
    Path("target.csv").write_bytes(excel(outputs.target)[1:].encode(encoding))
    assert f"--encoding {encoding}" in command.refusal()
    result = command.json("--encoding", encoding)
    assert (result["classes"], result["weights"]) == (NAMES, outputs.weights)


def test_target_columns_are_matched_by_name(command, outputs):
    outputs.target[["dog", "sea bird", "café"]].assign(label="?").to_parquet("target.parquet")
    assert command.json(target="target.parquet")["weights"] == outputs.weights


@pytest.mark.parametrize("kind", [int, float, "category"])
@pytest.mark.parametrize("path", ["val.csv", "val.parquet"])
def test_labels_may_be_indices(command, outputs, kind, path):
    table = outputs.validation.assign(label=pd.Series(outputs.labels).astype(kind))
    getattr(table, f"to_{path[4:]}")(path, index=False)
    assert command.json(validation=path)["weights"] == outputs.weights


def test_where_numbers_name_the_classes_a_label_is_a_name(command, outputs):
    numbers = dict(zip(NAMES, [3, 1, 2], strict=True))
    table = outputs.validation.rename(columns=numbers)
    table.assign(label=table["label"].map(numbers)).to_csv("val.csv", index=False)
    outputs.target.rename(columns=numbers)[[1, 2, 3]].to_csv("target.csv", index=False)
    assert command.json()["weights"] == outputs.weights
    table.assign(label=outputs.labels).to_csv("val.csv", index=False)
    assert "val.csv, row 2: the label is '0'" in command.refusal()


def test_a_class_may_be_called_id(command, outputs):
    for name, table in (("val.csv", outputs.validation), ("target.csv", outputs.target)):
        Path(name).write_text(plain(table).replace("dog", "id"), encoding="utf-8")
    assert command.json()["classes"] == ["café", "id", "sea bird"]


def test_one_column_means_two_classes(command, outputs):
    scores, labels, target = (
        outputs.val_logits[:, 0],
        outputs.labels == 0,
        outputs.target_logits[:, 0],
    )
    pd.DataFrame({"spam": scores, "label": labels}).to_csv("val.csv", index=False)
    Path("target.csv").write_text("spam\n" + "".join(f"{x}\n".replace(".", ",") for x in target))
    expected = ls.estimate(scores, labels.astype(int), target, method="bbse").weights.tolist()
    result = command.json()
    assert (result["classes"], result["weights"]) == (["not spam", "spam"], pytest.approx(expected))


def test_probabilities_need_saying_and_may_be_percentages(command, outputs):
    assert "val.csv, row 2" in command.refusal("--inputs", "probabilities")
    outputs.validation[NAMES] = softmax(outputs.val_logits, 1)
    outputs.validation.to_csv("val.csv", index=False)
    pd.DataFrame(100 * softmax(outputs.target_logits, 1), columns=NAMES).to_csv(
        "target.csv", index=False, float_format="%.6f%%"
    )
    assert "Pass --inputs probabilities" in command.refusal()
    assert command.json("--inputs", "probabilities")["weights"] == outputs.weights


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,5;;2,5;dog", "the score for 'dog' is empty"),
        ("1,5;#DIV/0!;2,5;dog", "'#DIV/0!', which is not a number"),
        ("1,5;1.234,5;2,5;dog", "'1.234,5', which is not a number"),
        ("1,5;1.234;2,5;dog", "decimal mark"),
        ("1,5;NaN;2,5;dog", "NaN"),
        ("1,5;2,5;dog", "has 3 cells, but the header has 4"),
        ("1,5;1,5;2,5;wolf", "the label is 'wolf'"),
        ("1,5;1,5;2,5;3", "the label is '3', but must be one of 'café', 'dog', 'sea bird'"),
        ("1,5;1,5;2,5;", "the label is empty"),
    ],
)
def test_a_bad_row_is_named_as_a_spreadsheet_counts_it(command, outputs, row, cause):
    lines = excel(outputs.validation).split("\r\n")
    lines[20], lines[79] = " ", row
    Path("val.csv").write_bytes("\r\n".join(lines).encode())
    message = command.refusal()
    assert message.startswith("labelshift: val.csv, row 80: ")
    assert cause in message


def test_rows_keep_their_numbers_across_blocks(command, outputs):
    lines = plain(pd.concat([outputs.target] * 600)).splitlines()
    lines[5], lines[30_000], lines[69_999] = " ", "", "1.5,x,2.5"
    Path("target.csv").write_bytes("\n".join(lines).encode())
    assert "target.csv, row 70000: the score for 'dog' is 'x'" in command.refusal()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda table: "", "is empty"),
        (lambda table: plain(table[:0]), "holds no rows"),
        (lambda table: plain(table, header=False), "needs a header row"),
        (lambda table: plain(table.drop(columns="dog")), "has no scores for 'dog'"),
        (lambda table: plain(table.assign(wolf=table["dog"] - 1)), "has scores for 'wolf'"),
        (lambda table: plain(table).replace("dog", "café"), "two columns are headed 'café'"),
        (
            lambda table: plain(pd.concat([table, table.sum().to_frame().T])),
            "row 122: this row holds totals",
        ),
    ],
)
def test_a_wrong_table_is_refused(command, outputs, text, cause):
    Path("target.csv").write_bytes(text(outputs.target).encode())
    message = command.refusal()
    assert "target.csv" in message
    assert cause in message


def test_validation_needs_labels(command):
    assert "needs a column headed 'label'" in command.refusal(validation="target.csv")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_cells_of_several_lines_survive_block_ends(command, outputs, ending):
    table = pd.concat([outputs.target] * 200).assign(text='She said:\n"1,2,3"\n' * 5)
    table.to_csv("target.csv", index=False, lineterminator=ending)
    result = command.json()
    assert (result["num_target"], result["weights"]) == (len(table), outputs.weights)


def test_an_open_quote_does_not_swallow_rows(command, outputs):
    lines = plain(outputs.target.assign(note="fine")).splitlines()
    lines[100] = '1.5,2.5,3.5,"never closed'
    Path("target.csv").write_bytes("\n".join(lines).encode())
    assert "quote" in command.refusal()
