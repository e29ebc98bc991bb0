"""A program for the task's own Python, 3.6 or later: run pytest and report each test. It imports nothing of ours.

Its folder holds `request.json`, which is deleted before any code of the repository runs. Each line of `report` is a
signature and a JSON pair, so that code which finds the file can't simply write to it.
"""

import hmac
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


class OwnModulesFirst:
    """The repository comes last on the path, so that it can shadow nothing but copies of itself."""

    def __init__(self, names: list, folders: list) -> None:
        self.names, self.folders = names, folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self.names and name not in sys.builtin_module_names:
            return importlib.machinery.PathFinder.find_spec(name, self.folders)
        return None


def make_plugin(pytest: Any, wanted: Any, say: Any) -> Any:
    canaries, expected_to_fail, outcomes = set(), set(), {}  # type: (set, set, dict)

    def must_fail() -> None:
        raise AssertionError

    def canary(neighbour: Any) -> Any:
        """If this passes, something makes every test pass."""
        parent, name = (
            neighbour.getparent(pytest.Module) or neighbour.session,
            "test_" + os.urandom(6).hex(),
        )
        item = getattr(pytest.Function, "from_parent", pytest.Function)(
            parent=parent, name=name, callobj=must_fail
        )
        canaries.add(item.nodeid)
        return item

    class Plugin:
        @pytest.hookimpl(hookwrapper=True)
        def pytest_cmdline_main(self, config: Any) -> Any:
            if hasattr(
                config.option, "numprocesses"
            ):  # xdist's workers would run without this plugin.
                config.option.numprocesses, config.option.dist = 0, "no"
            yield

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list) -> None:
            # The public data sets cut an id at its first space.
            chosen = [
                item
                for item in items
                if wanted is None or wanted & {item.nodeid, item.nodeid.split()[0]}
            ]
            expected_to_fail.update(item.nodeid for item in chosen if "xfail" in item.keywords)
            say("collected", [item.nodeid for item in chosen])
            items[:] = [canary(chosen[0]), *chosen, canary(chosen[-1])] if chosen else []

        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid
            if report.failed:
                outcomes[name] = "failed"
            elif outcomes.get(name) != "failed" and report.skipped:
                outcomes[name] = (
                    "xfailed"
                    if hasattr(report, "wasxfail") and name in expected_to_fail
                    else "skipped"
                )
            elif outcomes.get(name) != "failed" and report.passed and report.when == "call":
                outcomes[name] = "passed"
            if report.when == "teardown":
                outcome = outcomes.pop(name, "failed")
                say("canary", outcome) if name in canaries else say(outcome, name)

    return Plugin()


def main(python_path: str) -> None:
    folder = Path(__file__).parent
    request = json.loads((folder / "request.json").read_text())
    (folder / "request.json").unlink()
    report, key = (folder / "report").open("wb", buffering=0), request["key"].encode()

    def say(kind: str, value: Any) -> None:
        line = json.dumps([kind, value]).encode()
        report.write(
            b"\n" + hmac.new(key, line, "sha256").hexdigest().encode() + b" " + line + b"\n"
        )

    if "pytest" not in request["own_modules"] and importlib.util.find_spec("pytest") is None:
        sys.exit(sys.executable + " has no pytest")
    print(
        "Running the tests", flush=True
    )  # From here on, whatever goes wrong may be the patch's doing.

    os.environ["PYTHONPATH"] = python_path
    sys.path[:] = [*sys.path[1:], *python_path.split(":")]
    finder = OwnModulesFirst(request["own_modules"], python_path.split(":"))  # type: Any
    sys.meta_path.insert(0, finder)
    pytest = importlib.import_module("pytest")

    wanted = None if request["tests"] is None else set(request["tests"])
    files = [name for name in request["files"] if os.path.isfile(name)]  # noqa: PTH113 - it never raises
    if files or wanted is None:
        options = [
            "--rootdir",
            str(Path.cwd()),
            "--continue-on-collection-errors",
            "--maxfail=0",
            "--tb=line",
            "-q",
        ]
        pytest.main(
            [*options, *("./" + name for name in files)], plugins=[make_plugin(pytest, wanted, say)]
        )
    say("finished", None)
    sys.stdout.flush()
    os._exit(0)  # A thread that a test left running must not hold up the verdict.


if __name__ == "__main__":
    main(sys.argv[1])
