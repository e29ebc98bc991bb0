import logging

import pytest


@pytest.fixture(autouse=True)
def package_logger(monkeypatch):
    """The command line gives the logger a handler of its own, which would outlive the test and hide it from caplog."""
    for name in ("codescout_jax", "sandboxes"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
