import json
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT, GOLDENS = HERE.parents[1], HERE.parent / "goldens"

# The same everywhere, so that the tests share a few compiled programs.
LIMITS = {"max_model_len": 256, "max_num_seqs": 1, "max_batch_tokens": 16}
TINY = "--model random:tiny --max-model-len 256 --max-num-seqs 1 --max-batch-tokens 16"
# Of one layer, so it compiles sooner than `random:tiny`. It has no tokenizer.
SMALL = GOLDENS / "converted-format-1"
SMALL_LIMITS = LIMITS | {"max_model_len": 32}
SMALL_FLAGS = "--dtype float32 --max-model-len 32 --max-num-seqs 1 --max-batch-tokens 16"


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_has(mapping, keys):
    assert not set(keys.split()) - set(mapping)


def assert_holds(new, old):
    """`new` has all of `old`'s values, and its objects may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value)
    else:
        assert new == old


def assert_same_form(new, old, where="the result"):
    """`new` has all of `old`'s keys, with values of the same types. A null stands for any."""
    assert old is None or type(new) is type(old), where
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has no {key}"
            assert_same_form(new[key], value, f"{where}.{key}")
    elif isinstance(old, list) and old:
        assert new, f"{where} is empty"
        assert_same_form(new[0], old[0], f"{where}[0]")
