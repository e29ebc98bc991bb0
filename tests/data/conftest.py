import logging

import pytest


@pytest.fixture(autouse=True)
def package_logger(monkeypatch):
    """A command gives the logger a handler, which would outlive the test and bypass caplog."""
    for name in ("codescout_jax", "sandboxes"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
