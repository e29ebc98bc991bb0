import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.tasks.shorten import CUT_MARK, code_names, shorten

PROSE = "I have looked everywhere and it really is most annoying.\n" * 200
FRAMES = "".join(f'  File "/app/layer{n}.py", line {n}, in step{n}\n    go()\n' for n in range(40))
ISSUE = (
    "Saving fails on Sundays\nFirst I open the editor.\n"
    f"{PROSE}It may be `flush` or DiskCache.write_all here.\n"
    f"Traceback (most recent call last):\n{FRAMES}KeyError: 'sunday'\n{PROSE}"
)


def count(text):
    return len(text.split())


def test_an_issue_that_fits_is_left_alone():
    assert shorten(ISSUE, count(ISSUE), count) is ISSUE


def test_the_title_the_last_frames_the_names_and_then_the_beginning_are_kept():
    lines = shorten(ISSUE, 60, count).splitlines()
    assert lines[:2] == ["Saving fails on Sundays", "First I open the editor."]
    assert lines[-6:-1] == [
        CUT_MARK,
        *(f'File "/app/layer{n}.py", line {n}, in step{n}' for n in (37, 38, 39)),
        "KeyError: 'sunday'",
    ]
    assert lines[-1].startswith("flush DiskCache.write_all")


@pytest.mark.parametrize(
    "frame",
    ["    at pkg.Layer.step{n}(Layer.java:{n})", "main.step()\n\t/src/step{n}.go:{n} +0x1d"],
)
def test_where_the_innermost_frame_comes_first_the_first_are_kept(frame):
    trace = "\n".join(frame.format(n=n) for n in range(10, 50))
    kept = shorten(f"It stops\n{PROSE}boom\n{trace}", 16, count)
    assert re.findall(r"step(\d+)\S*:\d", kept)[:3] == ["10", "11", "12"]


def test_code_names():
    text = (
        "See https://x.org/a_b. Call run() or `go`, "
        "e.g. on pkg/mod.py with maxSize, os.path and a_b. Done."
    )
    assert code_names(text) == ["go", "run", "pkg/mod.py", "maxSize", "os.path", "a_b"]


@given(
    st.lists(st.sampled_from([*ISSUE.split("\n")[::7], "x" * 500, "名前" * 90, "", " "])),
    st.integers(16, 900),
)
def test_the_result_always_fits(lines, budget):
    assert len(shorten("\n".join(lines), budget, len)) <= budget


@pytest.mark.parametrize("unit", ["a", " ", "a.", "`", "File x ", "word another\n", "\t at x"])
def test_a_huge_issue_is_shortened_quickly(unit):
    began = time.process_time()
    assert shorten("Title\nx" + unit * (2_000_000 // len(unit)) + "y", 200, len).startswith(
        "Title\n"
    )
    assert time.process_time() - began < 5


GO = "panic: no slot\n\ngoroutine 1 [running]:\napp.(*node).get(0xc)\n\t/app/tree.go:451 +0x1d"
RUST = "thread 'main' panicked at src/a.rs:1:5:\nno slot\nstack backtrace:\n" + "".join(
    f"   0: f\n      at {place}\n"
    for place in [*["/rustc/abc/panicking.rs:64:5"] * 3, "./src/walk.rs:10:5"]
)
JAVA = "x.Full: no slot\n" + "".join(
    f"\tat x.Foo.bar({place})\n"
    for place in ["Foo.java:10", "Native Method", "Unknown Source", "Main.java:9"]
)
PYTHON = 'File "b.py", line 2, in g\n    raise\nclick.exceptions.BadParameter: no slot'


@pytest.mark.parametrize(
    ("trace", "frame"),
    [(GO, "tree.go:451"), (RUST, "walk.rs:10"), (JAVA, "Foo.java:10"), (PYTHON, "line 2")],
)
def test_the_error_and_the_innermost_frame_of_the_program_are_kept(trace, frame):
    kept = shorten(f"It stops\n{PROSE}{trace}", 30, count).partition(CUT_MARK)[2]
    assert "no slot" in kept and frame in kept


@pytest.mark.parametrize(("tokens", "is_cut"), [(100, False), (3000, False), (3900, True)])
def test_by_default_only_an_issue_that_leaves_no_room_to_reply_is_cut(tokens, is_cut):
    issue = "Title\n" + "so " * tokens
    messages = [{"role": "user", "content": issue}]
    shown = IssueLimit(RolloutSettings(context=4096), None).apply(messages, [], issue)
    assert (CUT_MARK in shown[0]["content"]) == is_cut
