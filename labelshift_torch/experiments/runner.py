"""Run a study: train the base models, run the missing trials, and write the results."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from tqdm import tqdm

from ..core.storage import State, atomic_path
from ..results.statistics import ShiftStatistics
from .changes import changed
from .config import dump_study
from .figures import draw_figures
from .settings import Study
from .store import Store, load_entry, save_entry, versions
from .stream import play_stream
from .summary import COLUMNS, summarise
from .training import Bench, load_data
from .trials import Row, run_trial

STAGES = ("base models", "extra epochs", "trials")
FINE_TUNED = ("extra-epochs", "reweighted", "true-weights")


@dataclass(frozen=True)
class Job:
    """Work whose result is one file. It reads only the files of earlier stages."""

    stage: str
    path: Path
    work: Callable[[], State]
    columns: Row | None = None

    def run(self) -> None:
        save_entry(self.path, self.work())


def run_study(study: Study) -> pd.DataFrame:
    """Run what is not yet finished in `study.output`, and return the tidy table of all trials."""
    output = Path(study.output or "results")
    data = load_data(study)
    benches = [
        Bench(study, data, seed, source)
        for source, seed in product(study.sources(), study.seed_list())
    ]
    _check(study, benches[0])
    store = Store(output / "cache", study, data)
    jobs = [job for bench in benches for job in _jobs(bench, store)]
    store.folder.mkdir(parents=True, exist_ok=True)
    for stage in STAGES:
        _run_missing([job for job in jobs if job.stage == stage], study.workers)

    trials = [(job.columns, load_entry(job.path)) for job in jobs if job.columns]
    table = pd.DataFrame(
        [columns | row for columns, entry in trials for row in entry["rows"]], columns=COLUMNS
    )
    texts = {
        "config.yaml": dump_study(study),
        "versions.json": json.dumps(
            versions() | {"device": _device_name(benches[0].device)}, indent=2
        ),
        "results.csv": table.to_csv(index=False, float_format="%.6g", lineterminator="\n"),
        "summary.md": summarise(table),
    }
    for name, text in texts.items():
        with atomic_path(output / name) as temporary:
            temporary.write_text(text, encoding="utf-8")
    # Reversed, so that each pattern keeps the stream of the first seed.
    streams = {
        columns["target"]: entry["mixes"] for columns, entry in trials[::-1] if "mixes" in entry
    }
    draw_figures(table, streams, data.class_names, output)
    return table


def _check(study: Study, bench: Bench) -> None:
    count = bench.data.num_classes
    checks: list[tuple[str, Callable[[], object]]] = [
        *(("estimators", partial(ShiftStatistics, count, method)) for method in study.estimators),
        *(("source", partial(shift.mix, count, 0, "source")) for shift in study.sources()),
        *(("target", partial(shift.mix, count, 0, "target")) for shift in study.targets()),
        *(("changes", partial(changed, bench.data, c, np.arange(1), 0)) for c in study.changes),
    ]
    for key, check in checks:
        try:
            check()
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    bench.check()


def _jobs(bench: Bench, store: Store) -> Iterator[Job]:
    study, origin = bench.study, (bench.seed, bench.source)
    columns = {"seed": bench.seed, "source": bench.source.kind, "source_value": bench.source.value}
    columns["change"] = "none"
    base, longer = store.path("model", origin), store.path("model", origin, study.finetune)
    yield Job("base models", base, partial(_train, bench, None))
    if "extra-epochs" in study.corrections and study.target:
        yield Job("extra epochs", longer, partial(_train, bench, base))
    for shift, change, correction in product(study.targets(), study.changes, study.corrections):
        finetune = (study.finetune, study.reweighting) if correction in FINE_TUNED else None
        model = longer if correction == "extra-epochs" else base
        for method in study.methods(correction):
            trial = {
                "target": shift.kind,
                "target_value": shift.value,
                "correction": correction,
                "estimator": method,
                "change": change,
            }
            recipe = origin, shift, study.data.target_rows, correction, method, finetune
            path = store.path("trial", *recipe, *[change] * (change != "none"))
            yield Job(
                "trials",
                path,
                partial(_trial, bench, model, shift, correction, method, change),
                columns | trial,
            )
    for pattern in study.stream.patterns:
        path = store.path("stream", origin, study.stream, pattern)
        yield Job(
            "trials", path, partial(_stream, bench, base, pattern), columns | {"target": pattern}
        )


def _train(bench: Bench, start: Path | None) -> State:
    if start is None:
        return {"model": bench.fit(bench.study.train)}
    return {"model": bench.fit(bench.study.finetune, load_entry(start)["model"])}


def _trial(bench: Bench, model: Path, *trial: Any) -> State:
    return {"rows": [run_trial(bench, load_entry(model)["model"], *trial).row()]}


def _stream(bench: Bench, model: Path, pattern: str) -> State:
    rows, mixes = play_stream(bench, load_entry(model)["model"], pattern)
    return {"rows": rows, "mixes": mixes}


def _run_missing(jobs: list[Job], workers: int) -> None:
    if not jobs:
        return
    missing = [job for job in jobs if not job.path.exists()]
    # joblib writes the data's arrays once, and every worker maps that one copy.
    finished = Parallel(workers, return_as="generator_unordered", batch_size=1)(
        delayed(job.run)() for job in missing
    )
    for _ in tqdm(
        finished, jobs[0].stage, total=len(jobs), initial=len(jobs) - len(missing), mininterval=1
    ):
        pass


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
