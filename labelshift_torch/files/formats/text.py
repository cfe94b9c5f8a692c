"""Text files, compressed or not, in blocks that Arrow can parse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from ..table import FileError
from . import Source

BLOCK_SIZE = 2**21  # characters
LONGEST_LINE = 2**23


@contextmanager
def open_text(source: Source) -> Iterator[IO[str]]:
    encoding = "utf-8-sig" if source.encoding == "utf-8" else source.encoding
    try:
        with source.open(source.path, "rt", encoding=encoding, newline="") as file:
            yield file
    except UnicodeError:
        cause = (
            f"is not {source.encoding} text; save it as UTF-8, or name its encoding "
            "(Excel's plain CSV: --encoding cp1252; its Unicode text: --encoding utf-16)"
        )
        raise FileError(source.name, cause) from None


def owned_buffer(text: str) -> pa.Buffer:
    """The text in Arrow's own memory.

    Given Python's memory or files, Arrow calls back from its threads, which can abort at exit.
    """
    block = pa.BufferOutputStream()
    block.write(text.encode())
    return block.getvalue()
