"""How a task's tests are run: by pytest, by a project's unittest script, or by SymPy's."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codescout_jax.envs.repair.verdict import named_tests
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.published import is_swe_smith, paths_in
from codescout_jax.tasks.task import Task

_UNITTEST_ID = re.compile(r"(\w+) \(([\w.]+)\)")
# SWE-bench hands every other file of a test_patch to the runner.
_DATA = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_DJANGO = ("tests/runtests.py", "--verbosity", "2", "--settings=test_sqlite", "--parallel", "1")
_SYMPY = ("bin/test", "-C", "--verbose")
MIDO_PREFIX = "../dev/"
"""SWE-smith runs mido's tests with /dev/null as their config, which shows in their ids."""


@dataclass(frozen=True)
class Suite:
    """One run of a project's tests."""

    runner: Literal["pytest", "unittest", "sympy"]
    command: tuple[str, ...]
    """A script or `-m` and a module, with options. For pytest, only more options."""
    targets: tuple[str, ...]
    """Files, or unittest's labels. With none, all the project's tests are run."""
    files: tuple[str, ...]
    """Those that hold the tests, as far as the row tells."""


def suite_of(task: Task, tests: Collection[str] | None, tree: Path | None = None) -> Suite:
    """The ids tell the runner. Without ids: pytest, on the files of `test_patch` or on all.

    `tree` lets another project be known by Django's layout or SymPy's.
    """
    added = _patched_files(task)

    def is_like(repo: str, script: str) -> bool:
        return task.repo == repo or bool(tree and (tree / script).is_file())

    if tests is None:
        files = tuple(path for path in added if re.search(r"(^|/)(test[^/]*|.*_test)\.py$", path))
        return Suite("pytest", (), files, files)
    if all(name.isidentifier() for name in tests) and is_like("sympy/sympy", _SYMPY[0]):
        return Suite("sympy", _SYMPY, added, added)
    # A docstring, which unittest prints as an id, may hold "::" too.
    of_pytest = [name for name in tests if re.match(r"[^\s:]+(::|\.\w+$)", name)]
    modules = _modules(tests)
    if len(of_pytest) * 2 > len(tests) or not (modules or task.repo == "django/django"):
        names = {name.removeprefix(MIDO_PREFIX).partition("::")[0] for name in tests}
        is_mido = any(name.startswith(MIDO_PREFIX) for name in tests)
        options = ("-c", "/dev/null") if is_mido else ()
        return Suite("pytest", options, tuple(sorted(names)), tuple(sorted(names)))
    if is_like("django/django", _DJANGO[0]):
        labels = (path.removesuffix(".py").removeprefix("tests/") for path in added)
        targets = tuple(label.replace("/", ".") for label in labels)
        files = added or tuple(f"tests/{_path(module)}" for module in modules)
        return Suite("unittest", _DJANGO, targets if task.row.get("test_patch") else modules, files)
    if modules == ("__main__",):
        return Suite("unittest", ("test.py", "--verbose"), (), ("test.py",))
    is_tornado = modules[0].startswith("tornado.test.")
    command = ("-m", "tornado.test.runtests" if is_tornado else "unittest", "--verbose")
    return Suite("unittest", command, modules, tuple(map(_path, modules)))


def held_back(task: Task) -> tuple[str, ...]:
    """As in SWE-smith, the agent does not see the files that hold the failing tests.

    A file with the bug in it stays, even if its doctests are among them.
    """
    if not is_swe_smith(task):
        return ()
    try:
        to_fix = named_tests(task).to_fix
    except CodeScoutError:  # A localization row names no tests.
        return ()
    return tuple(sorted(set(suite_of(task, to_fix).files) - set(paths_in(task.patch))))


def uses_pytest(task: Task) -> bool:
    """As far as the row tells."""
    try:
        tests = named_tests(task)
    except CodeScoutError:  # Its tests are yet to be found, and pytest finds them.
        return True
    return suite_of(task, tests.to_fix | tests.to_keep).runner == "pytest"


def _patched_files(task: Task) -> tuple[str, ...]:
    patch = str(task.row.get("test_patch") or "")
    paths = re.findall(r"^diff --git a/.* b/(.*?)\r?$", patch, re.MULTILINE)
    return tuple(path for path in paths if not path.endswith(_DATA))


def _modules(tests: Collection[str]) -> tuple[str, ...]:
    """Of `test_a (pkg.mod.Class)`, to which Python 3.11 adds the method's name again."""
    ids = filter(None, map(_UNITTEST_ID.fullmatch, tests))
    classes = {match[2].removesuffix(f".{match[1]}") for match in ids}
    return tuple(sorted({name.rpartition(".")[0] for name in classes} - {""}))


def _path(module: str) -> str:
    return module.replace(".", "/") + ".py"
