import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.checkpoint.random_weights import _fill, random_array
from gemma4_yoco.errors import CheckpointError
from gemma4_yoco.models.weight_spec import WeightSpec


def values(stored):
    return np.asarray(random_array(stored, jnp.dtype("float32")))


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("gemma-4-E2B", "gemma-4-E2B-it"),
        ("gemma-4-E4B", "gemma-4-E4B-it"),
        ("gemma-4-12B", "gemma-4-12B-it"),
        ("gemma-4-26B-A4B", "gemma-4-26B-A4B-it"),
        ("gemma-4-31B", "gemma-4-31B-it"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("Qwen3.5-0.8B", "Qwen3.5-0.8B"),
        ("Qwen3.5-4B", "Qwen3.5-4B"),
        ("Llama-2-7b", "Llama-2-7b-chat"),
    ],
)
def test_a_preset_is_the_published_model(shared_data, preset, published):
    ours = open_checkpoint(f"random:{preset}")
    theirs = open_checkpoint(shared_data / "checkpoints" / published)
    assert ours.config == theirs.config
    if (theirs.folder / "generation_config.json").exists():
        assert ours.generation == theirs.generation


def test_the_smollm2_preset_is_the_model_on_the_hub():
    try:
        theirs = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    except CheckpointError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))
    ours = open_checkpoint("random:SmolLM2-135M")
    assert (ours.config, ours.generation) == (theirs.config, theirs.generation)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(CheckpointError, match=r"no preset 'huge'.*gemma-4-E2B.*tiny"):
        open_checkpoint("random:huge")


def test_float32_and_bfloat16_models_have_the_same_weights():
    checkpoint = open_checkpoint("random:tiny")
    wide, narrow = (jax.tree.leaves(checkpoint.load(dtype)) for dtype in ("float32", "bfloat16"))
    assert {leaf.dtype.name for leaf in narrow} == {"bfloat16"}
    for a, b in zip(wide, narrow, strict=True):
        np.testing.assert_array_equal(a, np.asarray(b).astype(np.float32), strict=True)


def test_an_element_is_the_same_however_its_tensor_is_sliced_or_joined():
    a, b = WeightSpec.tensor("a", 12, 10, std=1.0), WeightSpec.tensor("b", 5, 10, mean=3.0, std=0.1)
    np.testing.assert_array_equal(values(a.slice(3, 7, axis=1)), values(a)[:, 3:7])
    joined = values(WeightSpec.join(b, a.slice(4, 9)))
    np.testing.assert_array_equal(joined, np.concatenate([values(b), values(a)[4:9]]))


def test_weights_are_uniform_and_uncorrelated():
    a, b = (values(WeightSpec.tensor(name, 512, 512, mean=0.25, std=0.5)) for name in "ab")
    assert a.mean() == pytest.approx(0.25, abs=0.005)
    assert a.std() == pytest.approx(0.5, rel=0.01)
    assert np.abs(a - 0.25).max() == pytest.approx(0.5 * 3**0.5, rel=0.01)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    # Structure among rows or columns would lift the norm above that of independent entries.
    assert np.linalg.norm(a - 0.25, ord=2) < 1.03 * (2 * 0.5 * 512**0.5)


def test_a_table_of_over_two_billion_elements_needs_no_large_temporary():
    shape = (262_144, 10_752)
    by_row = [jax.ShapeDtypeStruct(shape[:1], dtype) for dtype in ("uint32", "float32", "float32")]
    compiled = _fill.lower(*by_row, shape, jnp.dtype("bfloat16")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24
