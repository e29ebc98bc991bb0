"""SymPy's `bin/test`, on the tests that the task lists. An id is a function's bare name."""

import importlib
import os
import runpy
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

_OUTCOMES = {
    "test_pass": "passed",
    "test_xpass": "passed",
    "test_xfail": "xfailed",
    "test_skip": "skipped",
    "test_fail": "failed",
    "test_exception": "failed",
}


def run_tests(run: Any) -> None:
    """`run` is a `run_tests.Run`."""
    # The script would set this only after we have imported SymPy.
    os.environ["SYMPY_USE_CACHE"] = "no"
    for kind in (UserWarning, SyntaxWarning):
        warnings.simplefilter("ignore", kind)
    home = "testing" if Path("sympy/testing/runtests.py").exists() else "utilities"
    runtests = importlib.import_module("sympy." + home + ".runtests")

    canary = run.canary_name()
    # Files are run in the order of their paths.
    canary_files = ["sympy/" + folder + "/" + canary + ".py" for folder in ("AAA", "zzz")]
    for path in map(Path, canary_files):
        path.parent.mkdir(exist_ok=True)
        path.write_text("def " + canary + "():\n    assert False\n")
    _report(runtests, run, canary)

    targets = run.targets + canary_files if run.targets else []
    sys.argv = [*run.command, "--no-subprocess", *targets]
    sys.path.append(os.path.realpath("bin"))
    with suppress(SystemExit):
        runpy.run_path(os.path.realpath(run.command[0]), run_name="__main__")


def _report(runtests: Any, run: Any, canary: str) -> None:
    now = {"file": "", "test": ""}

    def names(function: Any) -> str:
        return function.__name__ + "\n" + now["file"] + ":" + function.__name__

    def is_wanted(_: Any, function: Any) -> bool:
        return function.__name__ == canary or run.wants(names(function))

    def enter(function: Any) -> None:
        now["test"] = names(function)
        if function.__name__ != canary:
            run.say("started", now["test"])

    def end(outcome: str) -> None:
        # The reporter is called while the exception is being handled.
        if outcome in ("skipped", "xfailed") and run.is_the_patchs_doing(sys.exc_info()[2]):
            outcome = "failed"
        if now["test"].startswith(canary):
            run.say("canary", outcome)
        elif now["test"]:  # Otherwise a file could not be loaded.
            run.say(outcome, now["test"])
        now["test"] = ""

    def before(method: str, action: Any) -> None:
        plain = getattr(runtests.PyTestReporter, method)

        def both(reporter: Any, *arguments: Any, **options: Any) -> Any:
            action(*arguments)
            return plain(reporter, *arguments, **options)

        setattr(runtests.PyTestReporter, method, both)

    plain_test_file = runtests.SymPyTests.test_file

    def test_file(tests: Any, path: str, *arguments: Any, **options: Any) -> None:
        now["file"] = os.path.relpath(path)
        if now["file"] not in run.done:
            run.say("loading", now["file"])
            plain_test_file(tests, path, *arguments, **options)

    runtests.SymPyTests.test_file = test_file
    runtests.SymPyTests.matches = is_wanted
    before("entering_test", enter)
    for method, outcome in _OUTCOMES.items():
        before(method, lambda *_, outcome=outcome: end(outcome))
