"""Tests the validation of list options, which every Python interface shares."""

import numpy as np
import pytest

from sparkrec.errors import InputError
from sparkrec.options import ListOptions


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("top", 2.5, "top must be an integer"),
        ("top", True, "top must be an integer"),
        ("top", 0, "top must be from 1 to 10,000"),
        ("diversity", "high", "diversity must be a number"),
        ("diversity", float("nan"), "diversity must be from 0 to 1"),
        ("reasons", "false", "reasons must be True or False"),
        ("repeats", "often", "repeats must be one of never, allow, only"),
    ],
)
def test_invalid_value_is_rejected_by_name(name, value, message):
    with pytest.raises(InputError, match=message):
        ListOptions.from_keywords({name: value}, "recommend")


def test_numpy_scalars_are_accepted():
    keywords = {"top": np.int64(3), "diversity": np.float32(0.5), "reasons": np.True_}
    expected = ListOptions(top=3, diversity=0.5, reasons=True)
    assert ListOptions.from_keywords(keywords, "recommend") == expected


def test_option_of_another_command_is_a_type_error():
    with pytest.raises(TypeError, match=r"similar\(\) got an unexpected keyword .*'diversity'"):
        ListOptions.from_keywords({"diversity": 0.5}, "similar")
