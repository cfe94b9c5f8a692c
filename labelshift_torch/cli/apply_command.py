"""`labelshift apply`: correct new rows, and decide on them, by a saved estimate."""

import argparse
import json
from pathlib import Path

from . import deciding


def run(options: argparse.Namespace) -> None:
    from ..files.json_output import VERSION
    from ..files.new_rows import open_new_rows
    from ..files.pair import ReadOptions
    from ..results.estimate import Estimate

    deciding.check_decisions(options, [options.estimate, options.target, options.costs])
    found = Estimate.load(options.estimate)
    if found.inputs == "features":
        raise ValueError(f"{options.estimate} was made from features, so it can correct no scores")
    if options.by is not None and not found.groups:
        raise ValueError(f"{options.estimate} has no groups; drop --by, or estimate with it")
    given = {key: getattr(options, key) for key in ("scores", "ids", "encoding", "by")}
    reading = ReadOptions(found.inputs, **given)
    with open_new_rows(options.target, found.classes, options.estimate, reading) as target:
        decider = deciding.decide(found, target, deciding.checked_costs(target, options), options)
    pooled = decider.rows if found.groups and options.by is None else decider.pooled_rows
    if options.json:
        counts = {"num_target": decider.rows, "num_pooled": pooled}
        named = {"classes": found.class_names, "score_columns": target.reading.group.columns}
        print(json.dumps({"version": VERSION} | named | counts | decider.summary()))
        return
    done = f"Wrote {decider.rows:,} rows to {options.corrected}, corrected by {options.estimate}."
    print(done, *deciding.in_words(decider, target, pooled), sep="\n\n")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
    parser.add_argument("estimate", type=Path, metavar="ESTIMATE", help="from estimate --save")
    deciding.add_target_options(
        parser.add_argument_group("files", deciding.FORMATS),
        parser.add_argument_group("columns", "needed only where the file leaves doubt"),
    )
    deciding.add_decision_options(parser)
    add = parser.add_argument_group("outputs").add_argument
    add("--corrected", type=Path, required=True, metavar="FILE", help=".csv, .parquet or .npz")
    add("--json", action="store_true", help="print a JSON object in place of the text")
