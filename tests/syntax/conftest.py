import logging

import pytest


@pytest.fixture(autouse=True)
def own_loggers(monkeypatch):
    """The command line replaces the loggers' handlers, which later tests would inherit."""
    for logger in map(logging.getLogger, ("codescout_jax", "sandboxes")):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
