import atexit
import functools
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from tests.sandboxes.engines import ENGINES, running_engine

# Before JAX starts: every test sees eight CPU devices, and most use one of them.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# torch's threads spin, and starve the other test processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Many tests, and the commands that they start, compile the same small programs. They share them for
# this test run alone. Its workers inherit the variable.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="codescout-tests-")
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"])

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def warnings(caplog, monkeypatch):
    """What our packages log, even after a command that ran in this process took their handlers."""
    for package in ("codescout_jax", "sandboxes"):
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def shared_data():
    """Public data that is kept beside the checkout, not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"{folder} is missing, and CI must run the tests that read it")
        pytest.skip(f"needs the public data in {folder}")
    return folder


@pytest.fixture(scope="session")
def _engines():
    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(running_engine(name)))


@pytest.fixture
def sandbox_settings(_engines, monkeypatch):
    """The `sandbox` section for a back end or a container engine, which is started if need be."""

    def settings(name):
        if name not in ENGINES:
            return {"isolation": name}
        for variable, value in _engines(name).items():
            monkeypatch.setenv(variable, value)
        return {"isolation": "container", "engine": name}

    return settings
