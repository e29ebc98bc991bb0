import logging

import pytest


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    """The command line turns propagation off, for every later test in the process."""
    monkeypatch.setattr(logging.getLogger("codescout_jax"), "propagate", True)
    return caplog
