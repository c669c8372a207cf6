from types import SimpleNamespace

import numpy as np
import pytest

from gemma4_yoco.errors import SettingError
from gemma4_yoco.sampling.params import SamplingParams

BAD = {
    "max_tokens": [0, -1, 1.5, "8", True, 2**31],
    "temperature": [-0.1, float("nan"), float("inf"), "0", True, np.True_, 10**400, 1j, [1]],
    "top_k": [-2, 2.5, False, np.eye(3)],
    "top_p": [0, 1.01, np.float32("nan")],
    "min_p": [-0.1, 2],
    "seed": [-2, 2**64, 10**5000, 0.5],
    "stop": ["", ["a", ""], [1], 7, b"a", {"a": 1}],
    "stop_token_ids": [3, "3", [-1], [1.5], [True]],
    "ignore_eos": [1, "no", None],
    "logprobs": [-1, 21, True],
    "skip_special_tokens": [0],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_gets_one_short_line_that_names_the_setting(name):
    for value in BAD[name]:
        with pytest.raises(SettingError) as error:
            SamplingParams(**{name: value})
        message = str(error.value)
        assert name.removesuffix("_token_ids") in message
        assert "\n" not in message and len(message) < 120


def test_numpy_values_and_lists_become_plain_and_hashable():
    given = SamplingParams(
        temperature=np.float16(0.5),
        seed=np.uint64(2**64 - 1),
        stop="end",
        stop_token_ids=np.array([1, 2]),
        ignore_eos=np.True_,
    )
    plain = SamplingParams(
        temperature=0.5, seed=2**64 - 1, stop=["end"], stop_token_ids=[1, 2], ignore_eos=True
    )
    assert repr(given) == repr(plain) and hash(given) == hash(plain)
    assert given.stop == ("end",)


def test_unset_filters_come_from_the_checkpoint_or_are_neutral():
    checkpoint = SimpleNamespace(temperature=0.7, top_k=64, top_p=None, min_p=None)
    assert SamplingParams(temperature=0, seed=3).resolved(checkpoint) == SamplingParams(
        temperature=0, top_k=64, top_p=1, min_p=0, seed=3
    )


def test_whole_numbers_may_be_floats_as_pandas_writes_them():
    params = SamplingParams(max_tokens=8.0, top_k=np.float64(5), seed=7.0, stop_token_ids=[1.0])
    assert params == SamplingParams(max_tokens=8, top_k=5, seed=7, stop_token_ids=[1])
    assert type(params.max_tokens) is int
