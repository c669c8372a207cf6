"""The soft tokens are donated to each launch of a tower."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from gemma4_yoco.engine.batching import Placement
from gemma4_yoco.engine.encoder import Encoder
from gemma4_yoco.media.item import Item

PLACEMENTS = [Placement(Item("tower", np.zeros((2, 3), np.uint8), 2), range(2), 0)]


@pytest.fixture
def encoder():
    model = SimpleNamespace(mesh=None, dtype=jnp.float32, config=SimpleNamespace(hidden_size=4))
    return Encoder(lambda config: config, lambda arrays: arrays, model, step_tokens=8)


def test_compiling_beside_a_launch_makes_no_array_that_could_replace_its_result(encoder):
    def launch(values):
        assert encoder.soft_tokens is values["soft_tokens"]
        return {"soft_tokens": values["soft_tokens"] + 1}

    encoder.run(PLACEMENTS, launch)
    assert encoder.soft_tokens.sum() == 32


def test_a_launch_that_was_interrupted_does_not_stop_the_next(encoder):
    def interrupted(values):
        values["soft_tokens"].delete()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encoder.run(PLACEMENTS, interrupted)
    encoder.run(PLACEMENTS, lambda values: {"soft_tokens": values["soft_tokens"] + 1})
    assert encoder.soft_tokens.sum() == 32
