from contextlib import ExitStack

import pytest

for package in ("fastapi", "uvicorn", "llguidance", "openai", "anthropic"):
    pytest.importorskip(package)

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


@pytest.fixture(params=["small", "published"])
def agent_tokenizer(request):
    """Gemma's markers with a small template, and its own files where they are at hand."""
    return (GEMMA, 300) if request.param == "small" else (request.getfixturevalue("gemma"), 262144)
