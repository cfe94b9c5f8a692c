"""Every format gives the library's result, carries other columns, and names a damaged file."""

import datetime
import gzip
import io
import json
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.special import softmax

import labelshift_torch as ls

from .conftest import NAMES


def parts(table, path, ending="parquet"):
    """A folder as Spark leaves it."""
    Path(path).mkdir()
    for number, start in enumerate(range(0, len(table), 40)):
        SAVERS[ending](table[start : start + 40], f"{path}/part-{number * 5}.{ending}")
    SAVERS[ending](table[:0], f"{path}/part-99.{ending}")
    for name in ("_SUCCESS", "_metadata", f".part-0.{ending}.crc"):
        Path(path, name).write_bytes(b"crc")


def json_lines(table, path):
    table.to_json(path, orient="records", lines=True)


SAVERS = {
    **dict.fromkeys(("csv", "csv.gz", "csv.bz2", "csv.xz"), lambda t, p: t.to_csv(p, index=False)),
    **dict.fromkeys(("jsonl", "jsonl.gz"), json_lines),
    "json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "parquet": lambda table, path: table.to_parquet(path, index=False, write_page_checksum=True),
    "xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "parts": parts,
    "csv-parts": lambda table, path: parts(table, path, "csv"),
    "json-parts": lambda table, path: parts(table, path, "jsonl"),
}


def both(outputs, ending, change=lambda table: table):
    files = {"validation": f"v.{ending}", "target": f"t.{ending}"}
    for side, path in files.items():
        SAVERS[ending](change(getattr(outputs, side)), path)
    return files


@pytest.mark.parametrize("ending", SAVERS)
def test_formats(command, outputs, ending):
    files = both(outputs, ending, lambda table: table.assign(row=table.index))
    result = command.json("--corrected", "out.csv", **files)
    assert (result["classes"], result["weights"]) == (NAMES, outputs.weights)
    assert pd.read_csv("out.csv")["row"].tolist() == list(range(120))


def pipeline(row):
    """What a Hugging Face pipeline gives with top_k=None: every class, the likeliest first."""
    return [{"label": NAMES[k], "score": float(row[k])} for k in np.argsort(-row)]


VECTORS = {
    "list": (list, ["parquet", "jsonl", "parts"]),
    "printed list": (np.ndarray.tolist, ["csv", "xlsx"]),
    "printed array": (str, ["csv"]),
    "record": (lambda row: dict(zip(NAMES, row, strict=True)), ["parquet", "jsonl"]),
    "pipeline": (pipeline, ["parquet", "jsonl"]),
    "printed pipeline": (lambda row: str(pipeline(row)), ["csv"]),
    "spark": (lambda r: {"type": 1, "size": None, "indices": None, "values": r}, ["parquet"]),
}


@pytest.mark.parametrize(("kind", "ending"), [(k, e) for k, v in VECTORS.items() for e in v[1]])
def test_one_column_holds_all_scores(command, outputs, kind, ending):
    def folded(table):
        rows, cell = table[NAMES].to_numpy(), VECTORS[kind][0]
        features = np.random.default_rng(0).normal(size=(len(rows), 3)).tolist()
        return table.drop(columns=NAMES).assign(features=features, logits=list(map(cell, rows)))

    result = command.json(**both(outputs, ending, folded))
    found = dict(zip(result["classes"], result["weights"], strict=True))
    assert [found[name] for name in NAMES] == outputs.weights


@pytest.mark.parametrize("dump", [json.dumps, lambda rows: "\n".join(map(json.dumps, rows))])
def test_a_pipelines_own_output_as_the_target(command, outputs, dump):
    outputs.validation[NAMES] = softmax(outputs.val_logits, 1)
    outputs.validation.to_csv("val.csv", index=False)
    Path("t.json").write_text(dump(list(map(pipeline, softmax(outputs.target_logits, 1)))))
    assert command.json("--inputs", "probabilities", target="t.json")["weights"] == outputs.weights


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_ranked_scores_need_their_classes_beside_them(command, outputs, ending):
    order = np.argsort(-outputs.target_logits)
    scores = np.take_along_axis(outputs.target_logits, order, 1).tolist()
    table = pd.DataFrame({"labels": np.array(NAMES)[order].tolist(), "scores": scores})
    SAVERS[ending](table, f"t.{ending}")
    assert command.json(target=f"t.{ending}")["weights"] == outputs.weights
    SAVERS[ending](table[["scores"]], f"t.{ending}")
    assert "sorted in every row" in command.refusal(target=f"t.{ending}")


def test_an_archive_of_one_score_and_other_things(command, outputs):
    scores, labels = outputs.val_logits[:, 1], outputs.labels == 1
    np.savez("v.npz", logits=scores, labels=labels, classes=["ham", "spam"], settings={"lr": 1})
    pd.Series(outputs.target_logits[:, 1], name="spam").to_csv("t.csv")
    expected = ls.estimate(scores, labels.astype(int), outputs.target_logits[:, 1], method="bbse")
    result = command.json(validation="v.npz", target="t.csv")
    assert result["classes"] == ["ham", "spam"]
    assert result["weights"] == pytest.approx(expected.weights.tolist())
    pd.Series(outputs.target_logits[:, 1], name="ham").to_csv("t.csv")
    assert "has no scores" in command.refusal(validation="v.npz", target="t.csv")


def test_a_short_list_is_named(command, outputs):
    rows = outputs.target_logits.tolist()
    rows[70].pop()
    pd.DataFrame({"logits": rows}).to_parquet("t.parquet")
    assert "t.parquet, row 70: 'logits' holds 2 scores" in command.refusal(target="t.parquet")


def test_a_folder_partitioned_by_label(command, outputs):
    outputs.validation.to_parquet("parts", partition_cols=["label"], index=False)
    assert command.json(validation="parts")["weights"] == outputs.weights
    assert "would become a part" in command.refusal("--corrected", "parts/x.csv", target="parts")


def test_npy(command, outputs):
    np.save("v.npy", outputs.val_logits)
    np.save("y.npy", outputs.labels)
    np.save("t.npy", np.asfortranarray(outputs.target_logits))
    assert command.json(target="t.npy")["weights"] == outputs.weights
    assert "--label" in command.refusal(validation="v.npy")
    result = command.json("--label", "y.npy", validation="v.npy")
    assert (result["classes"], result["weights"]) == (NAMES, outputs.weights)
    np.save("v.npy", outputs.validation.to_records(column_dtypes={"label": "U9"}))
    assert command.json(validation="v.npy")["weights"] == outputs.weights


def test_sheets_of_one_workbook(command, outputs):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"Notes": ["Model 3", "Saved in May"]}).to_excel(book, sheet_name="About")
        outputs.validation.to_excel(book, sheet_name="val")
    assert command.json(validation="book.xlsx")["weights"] == outputs.weights
    with pd.ExcelWriter("book.xlsx", mode="a") as book:
        outputs.target.to_excel(book, sheet_name="new")
    assert "'book.xlsx#val'" in command.refusal(validation="book.xlsx")
    result = command.json(validation="book.xlsx#val", target="book.xlsx#new")
    assert result["weights"] == outputs.weights


def test_a_bad_cell_in_a_workbook_is_named(command, outputs):
    outputs.target.to_excel("t.xlsx", index=False)
    book = openpyxl.load_workbook("t.xlsx")
    book.active["B80"] = "#DIV/0!"
    book.save("t.xlsx")
    assert "t.xlsx, row 80: the score for 'dog' is '#DIV/0!'" in command.refusal(target="t.xlsx")


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "jsonl", "parquet"])
def test_standard_input(command, outputs, monkeypatch, ending):
    content = Path(both(outputs, ending)["target"]).read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert command.json("--corrected", "out.npz", target="-")["weights"] == outputs.weights
    assert len(np.load("out.npz")["predictions"]) == 120


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_rs_write_table(command, outputs, delimiter):
    outputs.validation.to_csv("val.txt", sep=delimiter, index_label=False, quoting=2)
    assert command.json(validation="val.txt")["weights"] == outputs.weights


CARRIED = {
    "id": pa.array([2**62 + 1, None, -5]),
    "hash": pa.array([2**64 - 1, 1, 2], pa.uint64()),
    "predictions": pa.array(["a", None, "c"]),
    "probabilities": pa.array(["x", "y", "z"]).dictionary_encode(),
    "classes": pa.array([True, None, False]),
    "prediction": pa.array([7, 8, 9], pa.int8()),
    "label": pa.array(["?", "?", "!"]),
    " Two  spaces": pa.array([1000.5, -2.5e-5, None]),
    "when": pa.array([datetime.datetime(2024, 5, 1, 12)] * 3, pa.timestamp("us", "UTC")),
    "price": pa.array([Decimal("1000.10"), Decimal("2000.00"), None]),
    "tokens": pa.array([[1, 2], [], [3]]),
    "box": pa.array([[1, 2], [3, 4], [5, 6]]),
    "meta": pa.array([{"site": "n"}, {"site": "s"}, None]),
    "raw": pa.array([b"\xff\0", b"\xfe", b""]),
}


@pytest.fixture
def carried(command, outputs):
    table = pa.table(CARRIED).take(np.arange(120) % 3)
    whole = pa.table({n: outputs.target[n] for n in NAMES} | {n: table[n] for n in CARRIED})
    parquet.write_table(whole, "t.parquet")
    return table


def test_parquet_carries_every_type(command, carried):
    command.json("--corrected", "out.parquet", target="t.parquet")
    written = parquet.read_table("out.parquet")
    assert written.column_names == [*CARRIED, "corrected_prediction", *NAMES]
    assert written.select(list(CARRIED)).equals(
        parquet.read_table("t.parquet", columns=list(CARRIED))
    )


def test_npz_carries_every_type(command, carried):
    command.json("--corrected", "out.npz", target="t.parquet")
    saved = np.load("out.npz")
    for name in ("id", "hash", "predictions", "probabilities", "classes", "prediction", "box"):
        values = np.ma.array(saved[name], mask=saved.get(f"{name}_missing", False))
        assert values.tolist() == carried[name].to_pylist()
    assert list(map(json.loads, saved["tokens"])) == carried["tokens"].to_pylist()
    assert saved["corrected_classes"].tolist() == NAMES
    assert (saved["corrected_predictions"] == saved["corrected_probabilities"].argmax(1)).all()


def test_csv_carries_every_type(command, carried):
    command.json("--corrected", "out.csv", target="t.parquet")
    written = pd.read_csv("out.csv", dtype=str, keep_default_na=False)[:3]
    assert written["id"].tolist() == [str(2**62 + 1), "", "-5"]
    assert written["tokens"].tolist() == ["[1, 2]", "[]", "[3]"]
    assert written["raw"].tolist() == ["ff00", "fe", ""]


def test_pandas_reads_nullable_ids_back(command, outputs):
    ids = pd.array([2**62 + 1, None] * 60, "Int64")
    outputs.target.assign(id=ids).to_parquet("t.parquet")
    command.json("--corrected", "out.parquet", target="t.parquet")
    assert pd.read_parquet("out.parquet")["id"].array.equals(ids)


def test_text_is_carried_as_written(command, outputs):
    cells = ["007", "-1.50e-05", "2024-05-01", "NA", " ", "1,5"] * 20
    outputs.target.assign(id=cells).to_csv("target.csv", index=False)
    command.json("--corrected", "out.csv")
    assert pd.read_csv("out.csv", dtype=str, keep_default_na=False)["id"].tolist() == cells


def test_json_keys_keep_their_values_however_late_they_come(command, outputs):
    rows = pd.concat([outputs.target] * 300).assign(day="2024-05-01").to_dict("records")
    rows[-1] |= {"note": "last", "hash": 2**64 - 3}
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command.json("--corrected", "out.parquet", target="t.jsonl")
    last = parquet.read_table("out.parquet")[-1:].to_pylist()[0]
    assert (last["day"], last["note"], last["hash"]) == ("2024-05-01", "last", 2**64 - 3)


@pytest.mark.parametrize("ending", ["csv.gz", "jsonl.gz", "parquet", "xlsx", "npz", "npy", "jsonl"])
def test_a_damaged_file_is_named_and_never_misread(command, outputs, ending):
    path = Path(f"t.{ending}")
    if ending in SAVERS:
        SAVERS[ending](outputs.target, path)
    else:
        (np.savez if ending == "npz" else np.save)(path, outputs.target_logits)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for size in (0, 3, len(content) // 2, len(content) - 5):
        path.write_bytes(content[:size])
        assert command.refusal(target=path.name).startswith(f"labelshift: {path}")
    for place in rng.choice(len(content), 0 if ending in ("npy", "jsonl") else 8):  # no checksum
        path.write_bytes(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        status, out, error = command.run("--json", target=path.name)
        if status:
            assert error.startswith(f"labelshift: {path}")
        else:
            assert json.loads(out)["weights"] == outputs.weights


def test_json_as_python_writes_it(command, outputs):
    rows = outputs.target.assign(size=[np.nan, 150.5] * 60, id=[7, "b"] * 60).to_dict("records")
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert command.json(target="t.jsonl")["weights"] == outputs.weights
    rows[30]["dog"] = "n/a"
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "t.jsonl, row 31: the score for 'dog' is 'n/a'" in command.refusal(target="t.jsonl")


def test_a_damaged_part_is_named(command, outputs):
    parts(outputs.target, "t")
    Path("t/part-5.parquet").write_bytes(b"")
    assert "part-5.parquet: is damaged" in command.refusal(target="t")
    shutil.rmtree("t")
    Path("t").mkdir()
    assert "holds nothing" in command.refusal(target="t")


def test_a_bad_row_in_compressed_text_is_named(command, outputs):
    lines = outputs.target.to_json(orient="records", lines=True).splitlines()
    lines[49] = lines[49][:-9]
    Path("t.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert "t.jsonl.gz, row 50: " in command.refusal(target="t.jsonl.gz")
