"""Run pytest and report each test. This program imports nothing of ours, because it runs in the
task's own Python, 3.6 or later.

Its folder holds `request.json`, which is deleted before any code of the repository runs. Each line
of `report` is a signature and a JSON pair, so that code which finds the file can't simply write
to it.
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
    """An import finder that takes the repository's own modules from the repository.

    The repository comes last on the path, so that it can shadow nothing but copies of itself.
    """

    def __init__(self, names: list, folders: list) -> None:
        self.names = names
        self.folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """None leaves the module to the usual finders."""
        if name in self.names and name not in sys.builtin_module_names:
            return importlib.machinery.PathFinder.find_spec(name, self.folders)
        return None


def make_plugin(pytest: Any, wanted: Any, say: Any) -> Any:
    """A pytest plugin that runs the `wanted` tests between two canaries, and reports by `say`."""
    canaries = set()  # type: set
    expected_to_fail = set()  # type: set
    outcomes = {}  # type: dict

    def must_fail() -> None:
        raise AssertionError

    def canary(neighbour: Any) -> Any:
        """A test that must fail. If it passes, something makes every test pass."""
        parent = neighbour.getparent(pytest.Module) or neighbour.session
        name = "test_" + os.urandom(6).hex()
        make_item = getattr(pytest.Function, "from_parent", pytest.Function)
        item = make_item(parent=parent, name=name, callobj=must_fail)
        canaries.add(item.nodeid)
        return item

    def is_wanted(name: str) -> bool:
        # The public data sets cut an id at its first space.
        return wanted is None or name in wanted or name.split()[0] in wanted

    class Plugin:
        @pytest.hookimpl(hookwrapper=True)
        def pytest_cmdline_main(self, config: Any) -> Any:
            # xdist is turned off, because its workers would run without this plugin.
            if hasattr(config.option, "numprocesses"):
                config.option.numprocesses = 0
                config.option.dist = "no"
            yield

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list) -> None:
            chosen = [item for item in items if is_wanted(item.nodeid)]
            expected_to_fail.update(item.nodeid for item in chosen if "xfail" in item.keywords)
            say("collected", [item.nodeid for item in chosen])
            items[:] = [canary(chosen[0]), *chosen, canary(chosen[-1])] if chosen else []

        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid
            if report.failed:
                outcomes[name] = "failed"
            elif outcomes.get(name) != "failed" and report.skipped:
                is_expected = hasattr(report, "wasxfail") and name in expected_to_fail
                outcomes[name] = "xfailed" if is_expected else "skipped"
            elif outcomes.get(name) != "failed" and report.passed and report.when == "call":
                outcomes[name] = "passed"
            if report.when == "teardown":
                outcome = outcomes.pop(name, "failed")
                if name in canaries:
                    say("canary", outcome)
                else:
                    say(outcome, name)

    return Plugin()


def main(python_path: str) -> None:
    """`python_path` is the repository's PYTHONPATH, which this process was started without."""
    folder = Path(__file__).parent
    request = json.loads((folder / "request.json").read_text())
    (folder / "request.json").unlink()
    report = (folder / "report").open("wb", buffering=0)
    key = request["key"].encode()

    def say(kind: str, value: Any) -> None:
        line = json.dumps([kind, value]).encode()
        signature = hmac.new(key, line, "sha256").hexdigest().encode()
        report.write(b"\n" + signature + b" " + line + b"\n")

    if "pytest" not in request["own_modules"] and importlib.util.find_spec("pytest") is None:
        sys.exit(sys.executable + " has no pytest")
    # From here on, whatever goes wrong may be the patch's doing.
    print("Running the tests", flush=True)

    os.environ["PYTHONPATH"] = python_path
    sys.path[:] = [*sys.path[1:], *python_path.split(":")]
    finder = OwnModulesFirst(request["own_modules"], python_path.split(":"))  # type: Any
    sys.meta_path.insert(0, finder)
    pytest = importlib.import_module("pytest")

    wanted = None if request["tests"] is None else set(request["tests"])
    # Unlike Path.is_file, os.path.isfile never raises.
    files = [name for name in request["files"] if os.path.isfile(name)]  # noqa: PTH113
    if files or wanted is None:
        options = [
            "--rootdir",
            str(Path.cwd()),
            "--continue-on-collection-errors",
            "--maxfail=0",
            "--tb=line",
            "-q",
        ]
        paths = ["./" + name for name in files]
        pytest.main([*options, *paths], plugins=[make_plugin(pytest, wanted, say)])
    say("finished", None)
    sys.stdout.flush()
    os._exit(0)  # A thread that a test left running must not hold up the verdict.


if __name__ == "__main__":
    main(sys.argv[1])
