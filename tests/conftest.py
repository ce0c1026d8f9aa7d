import collections
import gc
import os
import socket

import hypothesis
import jax
import pandas as pd
import pytest

from afl_sim.drivers import sharing, tuning

# TEST_PLATFORMS=cuda,cpu runs the tests on a GPU. Otherwise a second CPU device stands for one.
PLATFORMS = os.environ.get("TEST_PLATFORMS", "cpu")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first process takes most of a GPU
jax.config.update("jax_platforms", PLATFORMS)
jax.config.update("jax_num_cpu_devices", 2)
# Compiling is most of the tests' time. The first notebook compiles as users do.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version__.startswith("0.10."):  # XLA ends the process at a flag that it does not know
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Hugging Face's libraries read these once, and some tests import them while they are collected.
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.path.join(os.path.dirname(__file__), "no_models"))
gc.set_threshold(100_000, 20, 20)  # tracing makes many objects, and few cycles

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")


def pytest_configure(config):
    if hasattr(pd.errors, "PandasChangeWarning"):  # which the oldest pandas that we allow lacks
        config.addinivalue_line("filterwarnings", "error::pandas.errors.PandasChangeWarning")


@pytest.hookimpl(tryfirst=True)  # before the markers choose
def pytest_collection_modifyitems(items):
    """The longest go first, so that no core is left waiting for one of them at the end."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")
    for item in items:
        if (cases := item.get_closest_marker("long_cases")) and item.callspec.id in cases.args:
            item.add_marker("long")


def pytest_sessionfinish():
    gc.freeze()  # or a worker would look through all of its traces several times before it ends


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keeps caches and data out of the home folder, for the tests and the commands they start."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    # JAX's own also serves the tests' arithmetic. CI keeps one for both tiers.
    compiled = os.environ.get("TEST_JAX_CACHE") or str(cache / "jax")
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=compiled,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_PLATFORMS=PLATFORMS,
        TFDS_DATA_DIR=str(cache / "tfds"),
        XDG_CACHE_HOME=str(cache),
        NO_PROXY="127.0.0.1",
        NO_GCE_CHECK="true",
    )
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    look_up, attempts = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            attempts.append(host)
            raise OSError("tests use loopback only")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not attempts


ABOUT_COMPILING = "test_kernel_cache", "test_disk_cache", "test_host", "test_boundaries"
KERNELS = collections.OrderedDict()


@pytest.fixture(autouse=True)
def shared_kernels(request, monkeypatch):
    """Tests share kernels as a sweep's cells do, unless they are about compiling."""
    is_exempt = request.module.__name__ in ABOUT_COMPILING
    if is_exempt or "optimized" in request.fixturenames:
        return
    original = sharing.KernelCache.__init__

    def init(self):
        original(self)
        self._kernels = KERNELS

    monkeypatch.setattr(sharing.KernelCache, "__init__", init)
    monkeypatch.setattr(tuning, "MAX_KERNELS_KEPT", 300)


@pytest.fixture
def optimized():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def quick_collections():
    """For a test that calls `gc.collect`, which would look through all that earlier ones left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def figures(monkeypatch):
    """The pictures that sweeps save, to be read in a test and not rendered."""
    saved = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: saved.append(self)
    )
    return saved
