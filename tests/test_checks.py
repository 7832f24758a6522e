import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import molbatch as mb
from molbatch.checks import (
    check_choice,
    check_finite,
    check_positive,
    check_version,
    check_whole,
    suggest,
)

THREES = [3, 3.0, np.int32(3), np.float32(3), np.array(3), torch.tensor(3.0), Fraction(3)]
NOT_NUMBERS = [True, None, "3", [3], 3j, math.nan, math.inf, -math.inf, torch.tensor([3])]


@pytest.mark.parametrize("value", THREES, ids=repr)
def test_a_number_of_any_type_becomes_a_plain_one(value):
    found = [check("n", value) for check in (check_whole, check_positive, check_finite)]
    assert found == [3, 3, 3] and list(map(type, found)) == [int, float, float]


@pytest.mark.parametrize("check", [check_whole, check_positive, check_finite])
@pytest.mark.parametrize("value", NOT_NUMBERS, ids=repr)
def test_what_is_not_a_finite_number_is_refused_by_name(check, value):
    with pytest.raises(mb.MolbatchError, match=r"^size must be"):
        check("size", value)


def test_whole_numbers_keep_within_their_bounds():
    assert check_whole("seed", 0, least=0) == 0
    assert check_whole("seed", 2**63 - 1, below=2**63) == 2**63 - 1
    for value, message in [(0, "from 1 up, not 0"), (1.5, "not 1.5"), (8, "below 8, not 8")]:
        with pytest.raises(mb.MolbatchError, match=message):
            check_whole("size", value, below=8)


def test_positive_numbers_keep_within_their_bounds():
    assert check_positive("decay", 0, zero=True, below=1) == 0
    assert check_finite("pressure", -2) == -2
    for value, rules, message in [
        (0, {}, "positive"),
        (-1, {"zero": True}, "from 0 up"),
        (1, {"below": 1}, "below 1"),
    ]:
        with pytest.raises(mb.MolbatchError, match=message):
            check_positive("decay", value, **rules)


def test_a_wrong_choice_lists_the_right_ones_and_the_nearest():
    assert check_choice("loss", "norm", ("norm", "squared")) == "norm"
    with pytest.raises(mb.MolbatchError, match=r"norm, squared, not 'nrom'. Did you mean 'norm'\?"):
        check_choice("loss", "nrom", ("norm", "squared"))
    with pytest.raises(mb.MolbatchError, match=r"not \['norm'\]"):
        check_choice("loss", ["norm"], {"norm": 1})
    assert suggest("xyz", ["norm"]) == ""


def test_only_a_later_format_is_refused():
    check_version("The store", 1, 2)
    check_version("The store", 2, 2)
    with pytest.raises(mb.MolbatchError, match=r"The store has version 3.* up to version 2"):
        check_version("The store", 3, 2)
