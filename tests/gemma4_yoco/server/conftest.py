from contextlib import ExitStack

import pytest

for package in ("fastapi", "uvicorn", "llguidance", "openai", "anthropic"):
    pytest.importorskip(package)

from tests.gemma4_yoco.server.agent import Shipper  # noqa: E402
from tests.gemma4_yoco.server.scripted import Scripted, running  # noqa: E402
from tests.gemma4_yoco.text.conftest import builtin as builtin  # noqa: E402
from tests.gemma4_yoco.text.conftest import gemma as gemma  # noqa: E402
from tests.gemma4_yoco.text.conftest import make_llama as make_llama  # noqa: E402
from tests.gemma4_yoco.text.families import GEMMA  # noqa: E402


@pytest.fixture
def serve():
    """Starts a server of its own for one test."""
    with ExitStack() as servers:
        yield lambda tokenizer=GEMMA, vocab_size=300, **settings: servers.enter_context(
            running(Scripted(tokenizer, vocab_size), **settings)
        )


@pytest.fixture(scope="module")
def _shared():
    with running(Scripted(GEMMA)) as server:
        yield server


@pytest.fixture
def server(_shared):
    _shared.service.script = "Hello"
    _shared.service.requests.clear()
    return _shared


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(scope="module")
def published(gemma):
    """A `Shipper` with Gemma's own tokenizer and template, which take seconds to set up."""
    with running(Shipper(gemma, 262144)) as server:
        yield server


@pytest.fixture(params=["small", "published"])
def shipper(request):
    """Gemma's markers with a small template, and its own files where they are at hand."""
    if request.param == "published":
        yield request.getfixturevalue("published")
    else:
        with running(Shipper(GEMMA)) as server:
            yield server
