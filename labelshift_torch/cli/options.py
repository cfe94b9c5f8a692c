"""Checks of options' values, made before any work is done."""

import argparse
import codecs
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

PLOT_ENDINGS = (".png", ".svg", ".pdf")


def check_output(
    path: Path | None, option: str, endings: Sequence[str], inputs: Sequence[Path | None] = ()
) -> None:
    """Raise unless `path` has one of the endings, can be written, and spoils no input."""
    if path is None:
        return
    from ..core.storage import check_writable

    if path.suffix.lower() not in endings:
        raise ValueError(f"{option} {path}: the name must end in {' or '.join(endings)}")
    for each in filter(Path.exists, filter(None, inputs)):
        if path.exists() and path.samefile(each):
            raise ValueError(f"{option} {path} would overwrite an input file; choose another name")
        if each.resolve() in path.resolve().parents:
            raise ValueError(f"{option} {path} would become a part of {each}; write it elsewhere")
    check_writable(path)


def seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(
            f"must be a whole number from 0 to 2**32 - 1; got {text!r}"
        )
    return int(text)


def fraction(text: str) -> float:
    """From "0.9" or "90%"."""
    with suppress(ValueError):
        if 0 < (value := float(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, such as 0.9; got {text!r}")


def encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def share(text: str) -> tuple[str | None, float]:
    """The class, if one is named, and the number in "0.3" or "cat=0.3"."""
    name, equals, number = text.rpartition("=")
    try:
        return name if equals else None, float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be a number or CLASS=NUMBER; got {text!r}"
        ) from None
