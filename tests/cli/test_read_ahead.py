import threading

import pytest
import torch

from labelshift_torch.files.read_ahead import in_turns


def test_readers_of_any_length_come_whole_and_in_turn():
    found = list(in_turns(iter("ab"), iter(""), iter("wxyz")))
    assert found == [(0, "a"), (2, "w"), (0, "b"), (2, "x"), (2, "y"), (2, "z")]


def test_a_readers_error_reaches_the_caller_and_nothing_is_left_changed():
    def failing():
        yield from "ab"
        raise ValueError("row 3")

    threads, running = torch.get_num_threads(), threading.active_count()
    torch.set_num_threads(3)
    try:
        with pytest.raises(ValueError, match="row 3"):
            list(in_turns(iter("abcdef"), failing()))
        assert (torch.get_num_threads(), threading.active_count()) == (3, running)
    finally:
        torch.set_num_threads(threads)
