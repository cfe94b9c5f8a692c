"""The command's time for each format, beside the time that the format's library takes to read it.

Two files of 10 classes are saved in each format. `read` loads both whole with pyarrow, NumPy or
openpyxl. `estimate` is the command's work up to the weights, and `command` all of
`labelshift estimate --method bbse --json`, whose tests, intervals and expected performance take the
same time for any number of rows past 50,000. Times are by the clock, with each library's own
number of threads, and are the best of `--repeats`. Imports are left out.
`memory` is the growth of the peak over the command's first run.
"""

import argparse
import contextlib
import io
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
from pyarrow import csv, json, parquet
from timing import synthetic_outputs

from labelshift_torch.cli import main as command
from labelshift_torch.files.pair import ReadOptions, open_pair

CLASSES = [f"class {letter}" for letter in "abcdefghij"]
WORKBOOK_ROWS = 20_000  # openpyxl would take minutes for a million


def read_workbook(path):
    return list(openpyxl.load_workbook(path, read_only=True).active.values)


READERS = {
    "csv": csv.read_csv,
    "csv.gz": csv.read_csv,
    "jsonl": json.read_json,
    "parquet": parquet.read_table,
    "list.parquet": parquet.read_table,
    "parts": parquet.read_table,
    "npz": lambda path: dict(np.load(path)),
    "npy": np.load,
    "xlsx": read_workbook,
}


def save(path: Path, form: str, logits: np.ndarray, labels: np.ndarray | None) -> None:
    label = {} if labels is None else {"label": labels}
    table = pa.table(dict(zip(CLASSES, logits.T, strict=True)) | label)
    if form in ("csv", "csv.gz"):
        with pa.output_stream(path) as stream:
            csv.write_csv(table, stream)
    elif form == "jsonl":
        table.to_pandas().to_json(path, orient="records", lines=True)
    elif form == "parquet":
        parquet.write_table(table, path)
    elif form == "list.parquet":
        pd.DataFrame({"logits": list(logits)} | label).to_parquet(path)
    elif form == "parts":
        size = len(table) // 8
        parquet.write_to_dataset(table, path, max_rows_per_file=size, row_group_size=size)
    elif form == "npz":
        np.savez(path, logits=logits, **label)
    elif form == "npy":
        np.save(path, logits)
        np.save(path.with_suffix(".labels.npy"), labels if label else 0)
    else:
        table.to_pandas().to_excel(path, index=False)


def best_seconds(call, repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def peak_megabytes() -> float:
    """Linux's high-water mark, which unlike `getrusage` starts afresh in a spawned process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(form: str, paths: list[Path], repeats: int) -> str:
    label = str(paths[0].with_suffix(".labels.npy")) if form == "npy" else "label"
    files = ["--validation", str(paths[0]), "--target", str(paths[1]), "--label", label]

    def whole_command():
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["estimate", *files, "--method", "bbse", "--json"]):
                raise SystemExit(1)

    def estimate():
        with open_pair(*paths, ReadOptions(label=label)) as pair:
            return pair.statistics("bbse", 0).estimate().weights

    before = peak_megabytes()
    whole_command()
    memory = peak_megabytes() - before
    calls = (lambda: [READERS[form](path) for path in paths]), estimate, whole_command
    read, weights, whole = (best_seconds(call, repeats) for call in calls)
    return (
        f"{form:13} read {read:6.3f} s  estimate {weights:6.3f} s ({weights / read:4.1f}×)"
        f"  command {whole:6.3f} s ({whole / read:4.1f}×)  memory {memory:4.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each file")
    parser.add_argument("--formats", nargs="+", default=list(READERS), choices=READERS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for form in args.formats:
        rows = min(args.rows, WORKBOOK_ROWS) if form == "xlsx" else args.rows
        val, labels, target = (each.numpy() for each in synthetic_outputs(len(CLASSES), rows))
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{side}.{form}") for side in ("val", "target")]
            save(paths[0], form, val, labels)
            save(paths[1], form, target, None)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(pool.submit(measure, form, paths, args.repeats).result(), flush=True)


if __name__ == "__main__":
    main()
