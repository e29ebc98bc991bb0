import logging
from types import SimpleNamespace

from codescout_jax.training import progress


def test_a_slow_first_step_does_not_inflate_the_time_left(monkeypatch, caplog):
    monkeypatch.setattr(
        progress, "time", SimpleNamespace(monotonic=iter([0, 100, 104, 110]).__next__)
    )
    with caplog.at_level(logging.INFO), progress.StageProgress("sft", 0, 13) as shown:
        for step in (1, 2, 3):
            shown.show(step, {})
    assert [message.split(", ")[-1] for message in caplog.messages[1:]] == [
        "0:00:44 left",
        "0:00:50 left",
    ]
