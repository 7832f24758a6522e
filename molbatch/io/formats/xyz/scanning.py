"""Compiled loops over xyz text. They mark whatever is unusual, and leave it to Python."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np
from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros

from molbatch.jit import kernel, subroutine

BLANK, OTHER = -1, -2
_MAX_EXPONENT = 60


def _powers_of_ten() -> np.ndarray:
    """Return [2 * _MAX_EXPONENT + 1, 2]: each power of ten as the sum of two floats."""
    exact = [Fraction(10) ** n for n in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
    return np.array([(float(power), float(power - Fraction(float(power)))) for power in exact])


_POWERS = _powers_of_ten()


@kernel
def line_counts(text: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return for each line the whole number that stands alone on it, or else BLANK or OTHER."""
    counts = np.empty(len(starts), np.int64)
    for line in range(len(starts)):
        at, end = starts[line], ends[line]
        if end - at >= 3 and text[at] == 0xEF and text[at + 1] == 0xBB and text[at + 2] == 0xBF:
            at += 3  # Files joined with `cat` keep their byte-order marks.
        while at < end and _is_space(text[at]):
            at += 1
        count = BLANK
        while at < end and 48 <= text[at] <= 57:
            count = min(max(count, 0) * 10 + (text[at] - 48), 10**17)
            at += 1
        while at < end and _is_space(text[at]):
            at += 1
        counts[line] = count if at == end else OTHER
    return counts


@kernel(inline="always")
def _is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@subroutine
def _times_power_of_ten(digits: int, exponent: int) -> float:
    """Return digits × 10^exponent, correctly rounded, or NaN where that cannot be shown.

    The product is formed to about 100 bits (Dekker 1971), and accepted if both ends of its error
    interval round to the same float.
    """
    if abs(exponent) > _MAX_EXPONENT:
        return np.nan
    power, power_rest = _POWERS[exponent + _MAX_EXPONENT, 0], _POWERS[exponent + _MAX_EXPONENT, 1]
    high = float(digits)
    low = float(digits - np.int64(high))
    product = high * power
    a = high * 134217729.0
    a = a - (a - high)
    b = power * 134217729.0
    b = b - (b - power)
    rest = ((a * b - product) + a * (power - b) + (high - a) * b) + (high - a) * (power - b)
    rest += high * power_rest + low * power
    # A full 18 digits may have had more cut off behind them.
    error = product * 1e-28 + (power if digits >= 10**17 else 0.0)
    result = product + (rest + error)
    return result if result == product + (rest - error) else np.nan


@subroutine
def _eight_bytes(text: np.ndarray, at: np.uint64) -> int:
    """Return eight bytes as a little-endian integer. This compiles to a single load."""
    packed: Any = 0
    for n in range(8):
        packed |= np.int64(text[at + np.uint64(n)]) << (8 * n)
    return packed


@subroutine
def _eight_digits(text: np.ndarray, at: np.uint64) -> int:
    """Return the value of the next eight bytes if all are digits, else -1 (Lemire 2021)."""
    packed = _eight_bytes(text, at)
    value = packed - 0x3030303030303030
    if (value | (packed + 0x4646464646464646)) & ~0x7F7F7F7F7F7F7F7F:
        return -1
    value = (value * 10 + (value >> 8)) & 0x00FF00FF00FF00FF
    value = (value * 100 + (value >> 16)) & 0x0000FFFF0000FFFF
    return (value * 10_000 + (value >> 32)) & 0xFFFFFFFF


@subroutine
def _leading_digits(word: np.ndarray) -> tuple[int, int]:
    """Return the first 18 significant digits, and how many follow them."""
    digits = dropped = 0
    for byte in word:
        if byte != 46 and digits < 10**17:
            digits = digits * 10 + (byte - 48)
        elif byte != 46:
            dropped += 1
    return digits, dropped


@kernel(locals={"digits": int64, "exponent": int64})
def read_words(
    text: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Split spans of text at white space. The byte at each span's end must be no part of a number.

    Returns:
        The words in each span; and for each word its value (NaN if it is no plain number), its
        start, and whether it is written as an integer.
    """
    room = 0
    for span in range(len(starts)):
        room += (ends[span] - starts[span] + 1) // 2
    counts = np.zeros(len(starts), np.int64)
    values = np.empty(room, np.float64)
    places = np.empty(room, np.uint32)
    integers = np.empty(room, np.bool_)
    # Unsigned positions spare numba its check for negative indices.
    one, eight, word = np.uint64(1), np.uint64(8), 0
    for span in range(len(starts)):
        at, end, first_word = np.uint64(starts[span]), np.uint64(ends[span]), word
        while True:
            if at + eight <= end:
                not_spaces = _eight_bytes(text, at) ^ 0x2020202020202020
                at += np.uint64(trailing_zeros(not_spaces) // 8)  # type: ignore[call-arg]
            while at < end and _is_space(text[at]):
                at += one
            if at >= end:
                break
            places[word] = at
            sign = 1.0 - 2.0 * (text[at] == 45)
            at += np.uint64((text[at] == 45) | (text[at] == 43))
            first, digits = at, 0
            exponent: Any = 0
            while 48 <= text[at] <= 57:
                digits = digits * 10 + (text[at] - 48)
                at += one
            length, integer = np.int64(at - first), text[at] != 46
            if not integer:
                point = at = at + one
                block = _eight_digits(text, at) if at + eight <= end else -1
                if block >= 0:
                    digits, at = digits * 10**8 + block, at + eight
                while 48 <= text[at] <= 57:
                    digits = digits * 10 + (text[at] - 48)
                    at += one
                exponent = -np.int64(at - point)
                length -= exponent
            valid: Any = length > 0
            if length > 18:  # `digits` has overflowed.
                digits, dropped = _leading_digits(text[first:at])
                exponent += dropped
            if valid and (text[at] | 32 == 101 or (text[at] | 32 == 100 and not integer)):
                at += one
                negative = text[at] == 45
                if negative or text[at] == 43:
                    at += one
                power, integer, valid = 0, False, False
                while 48 <= text[at] <= 57:
                    power, valid = min(power * 10 + (text[at] - 48), 10**9), True
                    at += one
                exponent += -power if negative else power
            while at < end and not _is_space(text[at]):
                at += one
                valid = False
            if not valid:
                value = np.nan
            elif digits < 2**53 and -22 <= exponent <= 0:  # Both are exact (Clinger 1990).
                value = digits / _POWERS[_MAX_EXPONENT - exponent, 0]
            else:
                value = _times_power_of_ten(digits, exponent)
            if integer and (digits >= 2**53 or (text[first] == 48 and at > first + one)):
                value = np.nan  # It may be an identifier.
            values[word], integers[word] = sign * value, integer
            word += 1
        counts[span] = word - first_word
    return counts, values[:word], places[:word], integers[:word]


@subroutine
def _starts_pair(text: np.ndarray, at: int, end: int) -> bool:
    """Return whether white space and a key=value follow, as after a path that ends in a slash."""
    if not _is_space(text[at]):
        return False
    while at < end and _is_space(text[at]):
        at += 1
    while at < end and not _is_space(text[at]) and text[at] != 61:
        at += 2 if text[at] == 92 else 1
    return at < end and text[at] == 61


@subroutine
def _word_end(text: np.ndarray, at: int, end: int, is_key: bool) -> tuple[int, int, int]:
    """Return the start and end of a key or value, without quotes, and where the next begins."""
    opening = text[at]
    if opening == 34 or opening == 39 or opening == 123:
        closing = 125 if opening == 123 else opening
        stop = at + 1
        while stop < end and text[stop] != closing:
            stop += 2 if text[stop] == 92 else 1
        if stop < end and (stop + 1 == end or _is_space(text[stop + 1]) or text[stop + 1] == 61):
            return at + 1, stop, stop + 1
        if opening == 34 and stop >= end:
            return at, end, -1
    stop, depth, quoted = at, 0, False
    while stop < end and (
        depth > 0 or not (_is_space(text[stop]) or (is_key and text[stop] == 61))
    ):
        if text[stop] == 92 and stop + 1 < end:
            stop += is_key or not _starts_pair(text, stop + 1, end)
        elif opening == 91:
            quoted ^= text[stop] == 34
            depth += 0 if quoted else (text[stop] == 91) - np.int64(text[stop] == 93)
        stop += 1
    return at, stop, stop


@kernel
def read_pairs(
    text: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split comment lines into key=value pairs.

    Returns:
        [pairs, 5] line, key's start and end, value's start and end (-1 for a key that
        stands alone); and for each line 0 if it is all tight pairs, 2 if a quote is open, else 1.
    """
    pairs = np.empty((len(text) // 2 + len(starts), 5), np.int64)
    loose = np.zeros(len(starts), np.int64)
    count = 0
    for line in range(len(starts)):
        at, end = starts[line], ends[line]
        while at >= 0:
            while at < end and _is_space(text[at]):
                at += 1
            if at >= end:
                break
            key_start, key_end, at = _word_end(text, at, end, True)
            value_start, value_end, after_key = -1, -1, at
            while 0 <= at < end and _is_space(text[at]):
                at += 1
            if 0 <= at < end and text[at] == 61:
                spaced = at > after_key
                at += 1
                value_start = value_end = ahead = at
                while ahead < end and _is_space(text[ahead]):
                    ahead += 1
                if ahead < end:
                    start, stop, after = _word_end(text, ahead, end, False)
                    # In `a= b=1`, a is empty.
                    following = (
                        -1 if spaced or ahead == at else _word_end(text, ahead, end, True)[2]
                    )
                    if not (0 <= following < end and text[following] == 61):
                        spaced |= ahead > at
                        value_start, value_end, at = start, stop, after
                loose[line] |= spaced
            else:
                loose[line] = 1
            if count < len(pairs):
                # Assigning a whole row takes two seconds to compile.
                for k, place in enumerate((line, key_start, key_end, value_start, value_end)):
                    pairs[count, k] = place
                count += 1
        if at < 0:
            loose[line] = 2
    return pairs[:count], loose


@kernel
def distinct_spans(
    text: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first span with each distinct content, and each span's place among those."""
    size = 2 * len(starts) + 1
    table = np.full(size, -1, np.int64)
    firsts, which = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    count = 0
    for span in range(len(starts)):
        word = text[starts[span] : ends[span]]
        slot = _hash(word) % size
        while table[slot] >= 0:
            first = firsts[table[slot]]
            if _is_same(word, text[starts[first] : ends[first]]):
                break
            slot = (slot + 1) % size
        if table[slot] < 0:
            table[slot], firsts[count] = count, span
            count += 1
        which[span] = table[slot]
    return firsts[:count], which


@subroutine
def _hash(word: np.ndarray) -> int:
    code = 0
    for byte in word:
        code = (code ^ byte) * 1099511628211 + 1
    return code


@subroutine
def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    same = len(one) == len(other)
    for n in range(len(one) if same else 0):
        same &= one[n] == other[n]
    return same
