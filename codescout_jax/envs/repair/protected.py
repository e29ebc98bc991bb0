"""Which files of a patch could change how the tests run, and so stay as the task has them."""

import re
import sys
from collections.abc import Collection
from pathlib import Path

from sandboxes.changes import Changes
from sandboxes.roots import source_folders

# Any suffix, and folders too: Python imports `conftest.so` or `conftest/` ahead of `conftest.py`.
_STEERS_THE_RUN = re.compile(
    r"(^|/)(conftest|sitecustomize|usercustomize|__pycache__)([./]|$)"
    r"|(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)(/|$)"
    r"|\.(pth|pyc|egg-link)$|(\.dist-info|\.egg-info|\.egg|(^|/)egg-info)(/|$)",
    re.IGNORECASE,
)
_TESTS = re.compile(
    r"(^|/)(tests?|testing|test[_-][^/]*|[^/]*_tests?|runtests|pytest|get_sympy)([./]|$)"
)
_PYTEST_NEEDS = {
    "_pytest",
    "pluggy",
    "py",
    "iniconfig",
    "packaging",
    "pygments",
    "exceptiongroup",
    "tomli",
    "xdist",
}


def own_modules(tree: Path) -> set[str]:
    """The names that the repository offers to `import`."""
    names = set()
    for folder in source_folders(tree):
        for entry in (tree / folder).iterdir():
            if entry.suffix == ".py" or (entry / "__init__.py").is_file():
                names.add(entry.stem)
    return names


def protected_paths(
    tree: Path, changes: Changes, test_files: Collection[str], true_fix: Collection[str]
) -> set[str]:
    """The paths in `changes` that must stay as the task has them.

    The true fix's own files count as source whatever they are called, like `django/test/client.py`.
    """
    own = own_modules(tree)
    prefixes = [f"{folder}/" for folder in source_folders(tree)]
    reserved = sys.stdlib_module_names | _PYTEST_NEEDS

    def shadows_a_module(path: str) -> bool:
        names = {re.split(r"[./]", path.removeprefix(prefix))[0] for prefix in prefixes} - own
        return any(name in reserved or name.startswith("pytest") for name in names)

    def is_protected(path: str) -> bool:
        is_test = bool(_TESTS.search(path))
        if _STEERS_THE_RUN.search(path) or (is_test and path in test_files):
            return True
        if path in true_fix:
            return False
        file = changes[path]
        is_link = bool(file and file.link)
        return is_test or path in test_files or shadows_a_module(path) or is_link

    return set(filter(is_protected, changes))
