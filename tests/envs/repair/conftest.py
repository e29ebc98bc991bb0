import logging

import pytest

from tests.envs.repair.helpers import ADD, CALC, CALC_BUG, DOUBLE, make_row, small_environment


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    return small_environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def calc(tmp_path):
    return make_row(tmp_path, "calc", CALC, CALC_BUG, [ADD], [DOUBLE])


@pytest.fixture(autouse=True)
def own_cache_and_loggers(tmp_path, monkeypatch):
    """The command line uses the user's cache, and replaces the loggers' handlers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    for logger in map(logging.getLogger, ("codescout_jax", "sandboxes")):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
