import resource
import time

import jax
import numpy as np
import pytest

from gemma4_yoco.errors import SettingError
from gemma4_yoco.runtime import link


@pytest.fixture
def locked(monkeypatch):
    """Sets the limit on locked memory that an unprivileged process would see."""
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    monkeypatch.setattr(link, "_may_send", lambda size: False)
    return lambda limit: monkeypatch.setattr(resource, "getrlimit", lambda _: (0, limit))


def test_a_sender_keeps_within_the_limit_on_locked_memory(locked, caplog):
    locked(8 * 2**20)
    window = link.send_window()
    assert window == 2 * 2**20
    assert "ulimit -l" in caplog.text

    sender, receiver = (link.Link(jax.devices()[0], "127.0.0.1", w) for w in (window, None))
    sent = jax.device_put(np.arange(2**20, dtype=np.int32))
    shape = jax.ShapeDtypeStruct(sent.shape, sent.dtype, sharding=sent.sharding)
    got = receiver.pull("127.0.0.1", sender.port, sender.offer(sent, 30), shape, 30)
    link.wait(got, time.monotonic() + 30)
    np.testing.assert_array_equal(got, sent)


def test_too_low_a_limit_is_refused_and_none_is_no_limit(locked):
    locked(64 * 2**10)
    with pytest.raises(SettingError, match="64 KiB, which is too low"):
        link.send_window()
    locked(resource.RLIM_INFINITY)
    assert link.send_window() is None
