"""Run a task's tests and report each one.

This folder holds `request.json`, which is deleted before any code of the repository runs. Each line
of `report` is a signature and a JSON pair, so that code which finds the file can't simply write
to it.
"""

import hmac
import importlib.machinery
import importlib.util
import json
import os
import sys
import traceback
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


class Run:
    """What a runner is asked for, and how it answers."""

    def __init__(self, request: dict, report: Any, spellings: Any) -> None:
        self.command = request["command"]
        self.targets = request["targets"]
        self.done = set(request["done"])
        """The tests and files that an earlier try got through, or crashed in."""
        self._wanted = None if request["tests"] is None else set(request["tests"])
        self._changed = {os.path.realpath(path) for path in request["changed"]}
        if "_pytest" in request["own_modules"]:  # Every skip then comes through the patched code.
            self._changed = {path for path in self._changed if "/_pytest/" not in path}
        self._key = request["key"].encode()
        self._report = report
        self._spellings = spellings
        self._process = os.getpid()

    def wants(self, test: str) -> bool:
        """Whether the task lists it, and it is still to be run."""
        is_listed = self._wanted is None or not self._wanted.isdisjoint(self._spellings(test))
        return is_listed and test not in self.done

    def say(self, kind: str, value: Any) -> None:
        """Add a line to the report."""
        if os.getpid() == self._process:  # A test's fork may run on into other tests.
            line = json.dumps([kind, value]).encode()
            signature = hmac.new(self._key, line, "sha256").hexdigest().encode()
            self._report.write(b"\n" + signature + b" " + line + b"\n")

    def is_the_patchs_doing(self, trace: Any) -> bool:
        """Whether a skip or an expected failure came through code that the patch changed."""
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
        return not self._changed.isdisjoint(map(os.path.realpath, files))

    @staticmethod
    def canary_name() -> str:
        """For a test that must fail. If it passes, something makes every test pass."""
        return "test_" + os.urandom(6).hex()


def main(python_path: str) -> None:
    """`python_path` is the repository's PYTHONPATH, which this process was started without."""
    folder = Path(__file__).parent
    request = json.loads((folder / "request.json").read_text())
    (folder / "request.json").unlink()
    spellings = importlib.import_module("id_spellings").spellings
    run = Run(request, (folder / "report").open("wb", buffering=0), spellings)
    runner = importlib.import_module("with_" + request["runner"])

    needs_pytest = request["runner"] == "pytest" and "pytest" not in request["own_modules"]
    if needs_pytest and importlib.util.find_spec("pytest") is None:
        sys.exit(sys.executable + " has no pytest")
    # From here on, whatever goes wrong may be the patch's doing.
    print("Running the tests", flush=True)

    os.environ["PYTHONPATH"] = python_path
    sys.path[:] = [*sys.path[1:], *python_path.split(":")]
    finder = OwnModulesFirst(request["own_modules"], python_path.split(":"))  # type: Any
    sys.meta_path.insert(0, finder)
    runner.run_tests(run)
    run.say("finished", None)
    sys.stdout.flush()
    os._exit(0)  # A thread that a test left running must not hold up the verdict.


if __name__ == "__main__":
    main(sys.argv[1])
