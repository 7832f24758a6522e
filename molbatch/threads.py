"""Which threads do the work on a CPU: molbatch's own helpers, or torch's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# The caller's number of threads, while torch has been left with one.
_BORROWED: ContextVar[int | None] = ContextVar("molbatch_threads", default=None)


def count_threads() -> int:
    """Return the number of threads that the caller has set for torch, which molbatch uses too."""
    return _BORROWED.get() or torch.get_num_threads()


@contextmanager
def borrow_threads() -> Iterator[None]:
    """Leave torch one thread for a while, so that molbatch's helpers have the other cores."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    token = _BORROWED.set(threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _BORROWED.reset(token)
