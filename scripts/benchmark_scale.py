"""Time and peak memory of everything that users call, from 2 to 10,000 classes.

Each cell runs in a process of its own, on synthetic outputs with as many target as validation rows.
Memory is the peak beyond the inputs. Cells with more than --most-values numbers a side, or with
fewer than two rows a class, are left out.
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
from timing import synthetic_outputs

import labelshift_torch as ls
from labelshift_torch.cli import main as command
from labelshift_torch.estimators.names import METHODS


def track(val, labels, target):
    tracker = ls.PriorTracker(val[:50_000], labels[:50_000])
    for batch in target.split(4096):
        tracker.update(batch)
    return tracker.target_prior


def blurred(target):
    target[:, 0] += 1
    return target.mul_(0.6)


def in_groups(val, labels, target, count=20):
    found = ls.estimate(val, labels, target, groups=np.arange(len(target)) % count)
    return [group.interval() for group in found.groups.values()]


def through_callback(val, labels, target):
    import lightning

    class Replay(lightning.LightningModule):
        def forward(self, logits):
            return logits

        def validation_step(self, batch, _index):
            self(batch[0])

    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    callback = ls.LabelShiftCallback(target=list(target.split(256)))
    batches = list(zip(val.split(256), labels.split(256), strict=True))
    lightning.Trainer(callbacks=[callback], **quiet).validate(
        Replay(), iter(batches), verbose=False
    )


def from_files(folder: Path):
    files = ["--validation", str(folder / "val.npz"), "--target", str(folder / "target.npz")]
    with contextlib.redirect_stdout(io.StringIO()):
        if command(["estimate", "--method", "bbse", "--json", *files]):
            raise RuntimeError("the command failed")


WORK = {
    **{name: lambda *arrays, name=name: ls.estimate(*arrays, name) for name in METHODS},
    "bbse+interval": lambda *arrays: ls.estimate(*arrays, "bbse").interval(),
    "auto+report": lambda *arrays: ls.estimate(*arrays).report(),
    "auto, changed inputs": lambda val, labels, target: ls.estimate(val, labels, blurred(target)),
    "performance": lambda *arrays: ls.estimate(*arrays).performance(),
    "prediction_sets": lambda *arrays: ls.estimate(*arrays).prediction_sets(arrays[2]),
    "decide": lambda *arrays: ls.estimate(*arrays).decide(arrays[2], [1] * arrays[2].shape[1]),
    "groups": in_groups,
    "to_html": lambda *arrays: ls.estimate(*arrays).to_html(),
    "detect_shift": ls.detect_shift,
    "check_label_shift": ls.check_label_shift,
    "tracker": track,
    "callback": through_callback,
    "command": from_files,
}


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def prepared(name: str, arrays, folder: Path):
    if name != "command":
        return arrays
    np.savez(folder / "val.npz", logits=arrays[0], labels=arrays[1])
    np.savez(folder / "target.npz", logits=arrays[2])
    return (folder,)


def measure(name: str, classes: int, rows: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        WORK[name](*prepared(name, synthetic_outputs(3, 300), Path(folder)))  # imports
        arguments = prepared(name, synthetic_outputs(classes, rows), Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak (Linux)
        before, start = megabytes("VmRSS"), time.perf_counter()
        WORK[name](*arguments)
        return f"{time.perf_counter() - start:8.3f} s {megabytes('VmHWM') - before:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=list(WORK))
    parser.add_argument("--classes", nargs="+", type=int, default=[2, 10, 100, 1000, 10_000])
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[10**3, 2 * 10**4, 10**5, 10**6, 10**7]
    )
    parser.add_argument("--most-values", type=float, default=2e8)
    args = parser.parse_args()
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch", "lightning"])
    print(f"{'rows a side':31}", *(f"{rows:19,}" for rows in args.rows))
    for name in args.work:
        for classes in args.classes:
            cells = []
            for rows in args.rows:
                cells.append("")
                if 2 * classes <= rows <= args.most_values / classes:
                    with ProcessPoolExecutor(1, context) as pool:
                        cells[-1] = pool.submit(measure, name, classes, rows).result()
            print(f"{name:21}{classes:6,} cl.", *(f"{cell:>19}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
