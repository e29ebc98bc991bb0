"""Tasks made by breaking one function of real Python source."""

import ast
import difflib
import functools
import hashlib
import importlib.util
import itertools
import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from codescout_jax.config.data import InjectSettings
from codescout_jax.curation.breakage import with_broken_tests
from codescout_jax.curation.mutations import Function, mutations_of
from codescout_jax.envs.repair.grading import Grader
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.background import run_coroutine
from codescout_jax.syntax.languages import is_test_file
from codescout_jax.syntax.python import parse_python
from codescout_jax.tasks.git import read_python_files
from codescout_jax.tasks.patches import split_lines
from codescout_jax.tasks.task import Task
from sandboxes.repositories import Repositories, register_folder

logger = logging.getLogger(__name__)

_PLAIN_DECORATORS = {"staticmethod", "classmethod", "property"}


@dataclass(frozen=True)
class Bug:
    """One broken function: the patch that breaks it, and an issue that reports it."""

    kind: str
    path: str
    qualified_name: str
    """`function` or `Class.method`."""
    issue: str
    patch: str


def inject_rows(
    settings: InjectSettings,
    seed: int,
    cache_dir: Path | None,
    store: Path | None = None,
    grader: Grader | None = None,
) -> list[dict[str, Any]]:
    """Rows in CodeScout's schema, taken from the sources in turn.

    Each source becomes a git repository: in `store`, a folder to give as `repos.source`, or else
    in the cache. `settings.find_tests` needs a `grader` that can see that place.
    """
    sources = dict.fromkeys(find_source(name) for name in settings.inject)
    streams = [_rows_of(folder, root, seed, settings, cache_dir, store) for folder, root in sources]
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams)))
    if settings.find_tests:
        assert grader
        grader.workspaces.check_writable([Task("", "")])
        rows = run_coroutine(with_broken_tests(in_turn, settings.count, grader))
    else:
        rows = list(itertools.islice(in_turn, settings.count))
    if not rows:
        with_symptom = " with that symptom" if settings.symptom else ""
        documented = "" if settings.name_function else "documented, "
        raise CodeScoutError(
            f"No function of {', '.join(settings.inject)} can take a bug{with_symptom}. "
            f"It must be public, outside the tests, {documented}and the only one of its name. "
            "Give more source."
        )
    if len(rows) < settings.count:
        logger.warning(
            "Only %d of %d tasks: %s has no more functions to break.",
            len(rows),
            settings.count,
            ", ".join(settings.inject),
        )
    return rows


def find_source(name: str) -> tuple[Path, str]:
    """The folder of a path or an installed package, and where it sits in its repository.

    Nothing is imported.
    """
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        folder = folder.resolve()
        return folder, folder.name if (folder / "__init__.py").exists() else ""
    top, *rest = name.split(".")
    # On a dotted name, find_spec would import the parent package.
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    for location in (spec and spec.submodule_search_locations) or ():
        folder = Path(location, *rest)
        if folder.is_dir():
            return folder, name.replace(".", "/")
    is_module = spec and not spec.submodule_search_locations
    problem = "is a single module" if is_module else "was not found"
    raise CodeScoutError(
        f"'{name}' {problem}. Give a folder of Python source, or the name of an installed package."
    )


def find_bugs(
    files: Mapping[str, bytes], rng: random.Random, name_function: bool = True, symptom: str = ""
) -> Iterator[Bug]:
    """One bug for each function that can take one, in random order.

    Files are parsed only as they are needed.
    """
    defined = [
        (name.decode(), path)
        for path in sorted(files)
        for name in re.findall(rb"def[ \t]+(\w+)\b", files[path])
    ]
    counts = Counter(name for name, _ in defined)
    candidates = [
        (name, path)
        for name, path in defined
        # With two definitions of a name, the issue would not have one right answer.
        if counts[name] == 1 and not name.startswith("_") and not is_test_file(path)
    ]
    rng.shuffle(candidates)
    functions_in = functools.cache(lambda path: _public_functions(path, files[path]))
    for name, path in candidates:
        if name not in functions_in(path):
            continue
        qualified_name, function = functions_in(path)[name]
        subject = f"`{name}`" if name_function else _described(function)
        if not subject:
            continue
        options = [
            option
            for option in mutations_of(function)
            if symptom in option.symptom and not _gives_away(f"{subject} {option.symptom}", path)
        ]
        if not options:
            continue
        # The kind is drawn first. Otherwise most bugs would be in an `if`.
        kind = rng.choice(sorted({option.kind for option in options}))
        mutation = rng.choice([option for option in options if option.kind == kind])
        patch = _diff(path, files[path], mutation.apply(files[path]))
        yield Bug(mutation.kind, path, qualified_name, f"{subject} {mutation.symptom}.", patch)


def _rows_of(
    folder: Path,
    root: str,
    seed: int,
    settings: InjectSettings,
    cache_dir: Path | None,
    store: Path | None,
) -> Iterator[dict[str, Any]]:
    name = root.replace("/", ".") or folder.name
    repo, commit = register_folder(folder, root, store, cache_dir)
    git_dir = Repositories(str(store or folder), cache_dir, cache_bytes=0).mirror(repo)
    files = read_python_files(git_dir, commit)
    rng = random.Random(f"{seed} {name}")
    for bug in find_bugs(files, rng, settings.name_function, settings.symptom):
        changes = {
            "edited_modules": [f"{bug.path}:{bug.qualified_name.partition('.')[0]}"],
            "edited_entities": [f"{bug.path}:{bug.qualified_name}"],
        }
        digest = hashlib.sha256(f"{bug.issue}{bug.patch}".encode()).hexdigest()[:10]
        yield {
            "instance_id": f"{name}.{bug.kind}.{digest}",
            "repo": repo,
            "base_commit": commit,
            "problem_statement": bug.issue,
            "patch": bug.patch,
            "use_patch": True,
            "file_changes": [{"file": bug.path, "changes": changes}],
        }


def _public_functions(path: str, source: bytes) -> dict[str, tuple[str, Function]]:
    """Top-level functions and methods, each with its qualified name, by their bare name.

    Those with a decorator that could change what they do are left out.
    """
    try:
        source.decode()  # A patch is UTF-8 text.
        tree = parse_python(source)
    except ValueError as error:
        logger.warning("No bugs go into %s: %s", path, error)
        return {}
    scopes = [("", tree.body)]
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            scopes.append((f"{node.name}.", node.body))
    return {
        node.name: (prefix + node.name, node)
        for prefix, body in scopes
        for node in body
        if isinstance(node, Function)
        and all(ast.unparse(decorator) in _PLAIN_DECORATORS for decorator in node.decorator_list)
    }


def _described(function: Function) -> str | None:
    paragraph = " ".join((ast.get_docstring(function) or "").partition("\n\n")[0].split())
    summary = paragraph.partition(". ")[0].rstrip(".")
    if not 3 <= len(summary.split()) <= 30 or re.search(rf"\b{function.name}\b", summary, re.I):
        return None
    return f'The function documented as "{summary}"'


def _gives_away(issue: str, path: str) -> bool:
    """Whether the issue holds the name of a folder or of the module, even inside a longer name."""

    def words(text: str) -> str:
        found = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+", text)
        return f" {' '.join(found).lower()} "

    return any(words(part) in words(issue) for part in PurePosixPath(path).with_suffix("").parts)


def _diff(path: str, before: bytes, after: bytes) -> str:
    old = split_lines(before.decode())
    new = split_lines(after.decode())
    lines = difflib.unified_diff(old, new, f"a/{path}", f"b/{path}")
    no_newline = "\n\\ No newline at end of file\n"
    body = "".join(line if line.endswith("\n") else line + no_newline for line in lines)
    return f"diff --git a/{path} b/{path}\n{body}"
