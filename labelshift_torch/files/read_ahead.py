"""Read several files at once, while the caller works on what has been read."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


def in_turns(*readers: Iterator[T]) -> Generator[tuple[int, T], None, None]:
    """Each reader's place and next item, in turn. Parsers release the GIL, so threads overlap."""
    # Files are opened in this thread, since opening a workbook changes the warning filters.
    turn = [(place, next(reader, None)) for place, reader in enumerate(readers)]
    with _cores_left_free(len(readers)), ThreadPoolExecutor(len(readers)) as pool:
        while ready := [(place, item) for place, item in turn if item is not None]:
            coming = [(place, pool.submit(next, readers[place], None)) for place, _ in ready]
            yield from ready
            turn = [(place, future.result()) for place, future in coming]


@contextmanager
def _cores_left_free(count: int) -> Iterator[None]:
    """torch's threads wait for each other by spinning, so sharing a core slows them tenfold."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - count))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
