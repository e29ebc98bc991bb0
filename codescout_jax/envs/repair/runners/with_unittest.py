"""A project's own script around unittest, such as Django's. Its modules are run whole."""

import os
import runpy
import sys
import unittest
from contextlib import suppress
from typing import Any

_OUTCOMES = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "failed",
    "addSkip": "skipped",
    "addExpectedFailure": "xfailed",
    "addUnexpectedSuccess": "passed",
    "addSubTest": "failed",
}


def run_tests(run: Any) -> None:
    """`run` is a `run_tests.Run`."""
    _report_runs(run)
    script, *options = run.command
    with suppress(SystemExit):
        if script == "-m":
            sys.argv = [*options, *run.targets]
            runpy.run_module(options[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [script, *options, *run.targets]
            folder = os.path.dirname(script)  # noqa: PTH120
            if folder:  # The repository's top is on the path already, where it shadows nothing.
                sys.path.insert(0, os.path.realpath(folder))
            runpy.run_path(os.path.realpath(script), run_name="__main__")


def _names(test: Any) -> str:
    """The runner prints a test's docstring in its name's place, and from 3.11 a longer name."""
    owner, _, method = test.id().rpartition(".")
    old = method + " (" + owner + ")"
    new = method + " (" + test.id() + ")"
    return "\n".join([old, new, str(test), (test.shortDescription() or "").strip()])


def _flatten(suite: Any) -> list:
    if not isinstance(suite, unittest.BaseTestSuite):
        return [suite]
    return [test for part in suite for test in _flatten(part)]


def _report_runs(run: Any) -> None:
    plain_run = unittest.TextTestRunner.run
    began = []  # type: list

    def must_fail(_: Any) -> None:
        raise AssertionError

    def canary() -> Any:
        name = run.canary_name()
        return type("Tests", (unittest.TestCase,), {name: must_fail})(name)

    def run_and_report(runner: Any, suite: Any) -> Any:
        if began:  # A test of the runner itself.
            return plain_run(runner, suite)
        began.append(True)
        tests = [test for test in _flatten(suite) if _names(test) not in run.done]
        run.say("collected", [_names(test) for test in tests])
        canaries = [canary(), canary()]
        make_result = runner._makeResult
        runner._makeResult = lambda: _watched(make_result(), run, canaries)
        runner.failfast = False
        try:
            return plain_run(runner, unittest.TestSuite([canaries[0], *tests, canaries[1]]))
        finally:
            del runner._makeResult
            began.clear()

    unittest.TextTestRunner.run = run_and_report  # type: ignore[assignment]


def _watched(result: Any, run: Any, canaries: list) -> Any:
    """The same result, which also tells `run` how each test ended."""
    seen = []  # type: list
    skips = _remember_skips()

    def after(method: str, action: Any) -> None:
        plain = getattr(result, method)

        def both(test: Any, *arguments: Any) -> None:
            plain(test, *arguments)
            action(method, test, *arguments)

        setattr(result, method, both)

    def start(_: str, test: Any) -> None:
        seen.clear()
        skips.clear()
        if test not in canaries:
            run.say("started", _names(test))

    def note(method: str, _: Any, *arguments: Any) -> None:
        if method == "addSubTest" and arguments[1] is None:
            return
        is_forced = method == "addSkip" and any(
            run.is_the_patchs_doing(skip.__traceback__) for skip in skips
        )
        seen.append("failed" if is_forced else _OUTCOMES[method])

    def stop(_: str, test: Any) -> None:
        outcome = "failed" if "failed" in seen or not seen else seen[-1]
        seen.clear()
        if test in canaries:
            run.say("canary", outcome)
        else:
            run.say(outcome, _names(test))

    after("startTest", start)
    after("stopTest", stop)
    for name in _OUTCOMES:
        after(name, note)
    return result


def _remember_skips() -> list:
    """Before Python 3.11, a result is told of a skip only when its exception is gone."""
    skips = []  # type: list

    def remember(skip: Any, *arguments: Any) -> None:
        Exception.__init__(skip, *arguments)
        skips.append(skip)

    unittest.SkipTest.__init__ = remember  # type: ignore[assignment]
    return skips
