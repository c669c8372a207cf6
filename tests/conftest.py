import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# Traced programs pile up to millions of objects, and a full collection then takes seconds.
gc.set_threshold(50_000, 20, 100)

# The GPU is shared between test processes, and with torch in the transformers comparison.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# There is a worker for each core already.
for library in ("OMP", "OPENBLAS"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

# For tensor parallelism. Subprocesses get as many, so that they share compiled programs.
jax.config.update("jax_num_cpu_devices", int(os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    """Compiled programs go to a folder for this run, which workers and subprocesses inherit."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="gemma4-yoco-xla-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        jax.config.update("jax_compilation_cache_dir", folder.name)
        # Most programs compile in less than JAX's default of a second, and many tests need each.
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_xdist_auto_num_workers(config):
    """A worker for each core and for each 5 GiB of memory. A single file runs in this process."""
    if len(config.args) == 1 and ".py" in config.args[0]:
        return 0
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(os.cpu_count(), memory // (5 * 2**30), 16), 1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share compiled programs, and so a worker. GPU tests each compile their own."""
    for item in items:
        if not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu"):
        capability = getattr(jax.devices()[0], "compute_capability", None)
        if capability != "9.0":
            pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="module", autouse=True)
def _room_for_programs():
    """Each program on a CPU takes memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the published configs and goldens in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def compilations():
    """A list that grows with each program that JAX compiles, or fetches from its disk cache."""
    programs = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            programs.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 0)()
    assert programs, "JAX has renamed the event"
    programs.clear()
    yield programs
    jax.monitoring.unregister_event_duration_listener(listen)
