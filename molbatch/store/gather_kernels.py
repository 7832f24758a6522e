"""Copying molecules out of many parts at once, through tables of addresses.

Addresses let one call serve any number of parts and dtypes. Callers keep the memory alive, and
have checked that each column is as long as its level; the kernels check every offset they follow.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import extending, types
from numba.core import cgutils

from molbatch.jit import kernel, subroutine

# Callers leave out an intrinsic's first parameter, which its type hints do not say.
intrinsic: Any = extending.intrinsic

FINE, OUT_OF_RANGE, UNMAPPED, DAMAGED = range(4)
# Neither byte occurs in UTF-8.
END_OF_TEXT, NO_TEXT = 0xFF, 0xFE


def _loader(kind: Any) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
            pointer = builder.inttoptr(args[0], context.get_value_type(kind).as_pointer())
            return builder.load(pointer, align=1)

        return kind(types.int64), build

    return load


_int64_at, _byte_at = _loader(types.int64), _loader(types.uint8)


@intrinsic
def _set_byte(_: Any, address: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[1], builder.inttoptr(args[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(types.int64, types.uint8), build


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build


@subroutine
def _bit_at(address: int, bit: int) -> int:
    """Return one bit of an Arrow bitmap. No bitmap means all ones."""
    return 1 if address == 0 else (_byte_at(address + (bit >> 3)) >> (bit & 7)) & 1


@kernel
def locate(
    positions: np.ndarray,
    bounds: np.ndarray,
    mapped: np.ndarray,
    level_table: np.ndarray,
    levels: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
) -> tuple[int, int]:
    """Find molecules. Return a status, and the entry of `positions` that it is about.

    Args:
        positions: [n] molecules.
        bounds: [parts + 1] the first molecule of each part.
        mapped: [parts] whether the tables are filled in.
        level_table: [parts, all levels, 2] the address of the offsets, and the number of rows.
        levels: [L] the levels wanted.
        starts: Out, [2 + L, n]: the part, the molecule within it, and its first row in each level.
        offsets: Out, [L, n + 1].
    """
    for n in range(len(positions)):
        position = positions[n]
        if position < 0 or position >= bounds[-1]:
            return OUT_OF_RANGE, n
        part, span = 0, len(mapped)
        while span > 1:
            half = span >> 1
            part += half * (bounds[part + half] <= position)
            span -= half
        if not mapped[part]:
            return UNMAPPED, n
        starts[0, n] = part
        starts[1, n] = position - bounds[part]
    for slot, level in enumerate(levels):
        offsets[slot, 0] = 0
        for n in range(len(positions)):
            address = level_table[starts[0, n], level, 0] + 8 * starts[1, n]
            first, end = _int64_at(address), _int64_at(address + 8)
            if first < 0 or end < first or end > level_table[starts[0, n], level, 1]:
                return DAMAGED, n
            starts[2 + slot, n] = first
            offsets[slot, n + 1] = offsets[slot, n] + end - first
    return FINE, 0


@kernel
def copy_columns(
    starts: np.ndarray,
    offsets: np.ndarray,
    addresses: np.ndarray,
    steps: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Copy the located molecules' rows.

    Args:
        starts: From `locate`.
        offsets: From `locate`.
        addresses: [buffers, parts].
        steps: [K, 4] the buffer, the level's slot or -1, the bytes of a row of the target, and
            whether the source holds a bit for each of those bytes.
        targets: [K] addresses to write to.
    """
    parts = starts[0]
    for k in range(len(steps)):
        sources, slot, width = addresses[steps[k, 0]], steps[k, 1], steps[k, 2]
        firsts, target = starts[2 + slot], targets[k]
        if slot < 0 and width == 8 and not steps[k, 3]:
            # A constant size compiles to one move, and lets the cache misses overlap.
            for n in range(len(parts)):
                _copy(target + 8 * n, sources[parts[n]] + 8 * firsts[n], 8)
            continue
        for n in range(len(parts)):
            size = width if slot < 0 else width * (offsets[slot, n + 1] - offsets[slot, n])
            if steps[k, 3]:
                for bit in range(size):
                    _set_byte(target + bit, _bit_at(sources[parts[n]], firsts[n] * width + bit))
            elif size:
                _copy(target, sources[parts[n]] + firsts[n] * width, size)
            target += size


@kernel
def copy_text(
    starts: np.ndarray, offsets: np.ndarray, slot: int, table: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the located rows of an Arrow string column, each followed by END_OF_TEXT.

    `table` is [4, parts]: the addresses of the validity, offsets and bytes, and the number of
    bytes. Also returns the first molecule whose offsets are damaged, or -1.
    """
    out = np.empty(0, np.uint8)
    for writing in (False, True):
        size = 0
        for n in range(starts.shape[1]):
            part, first = starts[0, n], starts[2 + slot, n]
            rows = 1 if slot < 0 else offsets[slot, n + 1] - offsets[slot, n]
            for row in range(first, first + rows):
                begin = _int64_at(table[1, part] + 8 * row)
                end = _int64_at(table[1, part] + 8 * row + 8)
                if begin < 0 or end < begin or end > table[3, part]:
                    return out, n
                held = _bit_at(table[0, part], row)
                length = end - begin if held else 1
                if writing:
                    if held:
                        _copy(np.int64(out.ctypes.data) + size, table[2, part] + begin, length)
                    else:
                        out[size] = NO_TEXT
                    out[size + length] = END_OF_TEXT
                size += length + 1
        if not writing:
            out = np.empty(size, np.uint8)
    return out, -1
