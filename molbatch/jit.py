"""Every CPU kernel is compiled with numba and kept on disk through `kernel`."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

_Function = TypeVar("_Function", bound=Callable[..., object])


@overload
def kernel(function: _Function, /) -> _Function: ...
@overload
def kernel(**options: object) -> Callable[[_Function], _Function]: ...
def kernel(function: Callable[..., object] | None = None, /, **options: object) -> object:
    """Compile a function on its first call, free of the GIL, and keep the result where possible.

    Use it as `@kernel`, or with further options of `numba.njit` as `@kernel(inline="always")`.
    """
    if function is None:
        return functools.partial(kernel, **options)
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(**options)(function)  # type: ignore[call-overload]
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder can be written.
        compiled._cache = _Cache(function)
    compiled.compile = _without_collecting()(compiled.compile)
    return compiled


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, whose walks over torch's objects are a fifth of compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def subroutine(function: _Function) -> _Function:
    """Mark a function that only kernels call, which then compiles sooner than a kernel does.

    It gets no wrapper for Python, and no copy for each constant that it is passed.
    """
    register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return function


def cache_folder(function: Callable[..., object]) -> Path | None:
    """Return the folder in which numba would keep a function, or None if it can write nowhere."""
    with suppress(RuntimeError):
        return Path(FunctionCache(function).cache_path)
    return None


class _Cache(FunctionCache):
    """This is numba's cache, except that a damaged file or a full disk only costs a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # Saving reads the index first, which stays damaged if it could not be flushed.
        with suppress(Exception):
            super().save_overload(sig, data)
