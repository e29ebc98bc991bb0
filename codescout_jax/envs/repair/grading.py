"""Grading a patch: a fresh sandbox, the tests as the task has them, and one signed result for each test."""

import asyncio
import hashlib
import hmac
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from codescout_jax.config.env import RepairSettings
from codescout_jax.envs.repair.protected import own_modules, protected_paths
from codescout_jax.envs.repair.verdict import Verdict, named_tests
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import InfrastructureError
from codescout_jax.tasks.task import Task
from sandboxes.changes import Changes, PatchError, from_patch
from sandboxes.shell import Shell

_PROGRAM = Path(__file__).with_name("run_tests.py").read_bytes()
_COMMAND = 'env -u PYTHONPATH python3 -s "$TMPDIR/grading/run_tests.py" "$PYTHONPATH"'
_STARTED = "Running the tests"
_MAX_REPORT_BYTES = 128 * 2**20
_REMEMBERED = 1024


@dataclass(frozen=True)
class Report:
    """One run of the tests."""

    outcomes: dict[str, str] = field(default_factory=dict)
    """By test: passed, failed, skipped, xfailed (as its own mark expects), or unfinished."""
    ignored: tuple[str, ...] = ()
    cut_short: str = ""
    void: str = ""
    output: str = ""
    """The end of what pytest printed. It is for people, and never parsed."""

    def passing(self, tests: Collection[str], *, or_xfailed: bool = False) -> set[str]:
        """An id that was cut at its first space stands for all the tests that begin so."""
        by_id = defaultdict(set)
        for name, outcome in self.outcomes.items():
            by_id[name if name in tests else name.split()[0]].add(outcome)
        good = {"passed", "xfailed"} if or_xfailed else {"passed"}
        return {test for test in tests if by_id[test] and by_id[test] <= good}


class Grader:
    def __init__(
        self, workspaces: Workspaces, settings: RepairSettings, workers: int | None = None
    ) -> None:
        """At most `workers` test runs go at once, by default one a core, so that load causes no timeouts."""
        self.workspaces, self._settings = workspaces, settings
        self.workers = workers or len(os.sched_getaffinity(0))
        self._slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
            WeakKeyDictionary()
        )
        self._verdicts: dict[tuple[Task, bytes], Verdict] = {}
        self._gradable: set[Task] = set()

    async def grade(self, task: Task, patch: str) -> Verdict:
        """Equal patches, of which most groups have some, share one run."""
        tests = named_tests(task)
        key = task, hashlib.sha256(repr((tests, patch)).encode()).digest()
        async with self._slot():
            if known := self._verdicts.get(key):
                return known
            report = await self._run(task, patch, tests.to_fix | tests.to_keep, reverse=False)
            if not (report.outcomes or report.void or report.cut_short):
                await self._check_gradable(task, tests.to_fix | tests.to_keep)
        if report.void:
            return Verdict(ignored=report.ignored, void=report.void)
        fixed, kept = report.passing(tests.to_fix), report.passing(tests.to_keep, or_xfailed=True)
        verdict = Verdict(
            progress=len(fixed) / len(tests.to_fix) if tests.to_fix else 0.0,
            maintenance=len(kept) / len(tests.to_keep) if tests.to_keep else 1.0,
            not_passed=(*sorted(tests.to_fix - fixed), *sorted(tests.to_keep - kept)),
            ignored=report.ignored,
            cut_short=report.cut_short,
        )
        if not report.cut_short:
            self._verdicts = dict([*self._verdicts.items(), (key, verdict)][-_REMEMBERED:])
        return verdict

    async def run(
        self, task: Task, patch: str, tests: Collection[str] | None, *, reverse: bool = False
    ) -> Report:
        """Always a new run. With no `tests`, all that pytest finds."""
        async with self._slot():
            return await self._run(task, patch, tests, reverse)

    async def _check_gradable(self, task: Task, tests: Collection[str]) -> None:
        """No test was found. That is the patch's doing only if they are found with the true fix."""
        if task.patch and task not in self._gradable:
            report = await self._run(task, task.patch, tests, reverse=task.use_patch)
            if not report.outcomes:
                raise InfrastructureError(
                    f"{task.instance_id}: pytest finds none of its tests, even with the true fix. They need pytest's "
                    f"ids, and their imports in the image or in sandbox.python. {report.void or report.output[-500:]}"
                )
            self._gradable.add(task)

    async def _run(
        self, task: Task, patch: str, tests: Collection[str] | None, reverse: bool
    ) -> Report:
        seconds = self._settings.test_seconds + self._settings.seconds_per_test * len(tests or ())
        files = sorted({test.partition("::")[0] for test in tests or ()})
        async with self.workspaces.shell(task, writable=True, seconds=seconds) as shell:
            try:
                changes, ignored = await asyncio.to_thread(
                    _admitted, task, shell.tree, patch, reverse, files
                )
                await shell.apply(changes)
            except PatchError as error:
                return Report(void=f"the patch does not apply ({error})")
            key = secrets.token_hex(16)
            request = {"key": key, "own_modules": sorted(own_modules(shell.tree)), "files": files}
            try:
                shell.files.write("/tmp/grading/run_tests.py", _PROGRAM)
                names = None if tests is None else sorted(tests)
                shell.files.write(
                    "/tmp/grading/request.json", json.dumps(request | {"tests": names}).encode()
                )
            except OSError as error:
                raise InfrastructureError(
                    f"Can't set up the tests ({error}). Raise sandbox.scratch_mb."
                ) from error
            result = await shell.run(_COMMAND)
            said = list(_signed_lines(shell, key))
        output = result.render()[-2000:]
        # It is printed before any of the repository's code runs, so a patch can't pose as a broken machine.
        if _STARTED not in result.output and not (result.truncated or said):
            raise InfrastructureError(f"{task.instance_id}: the tests can't start: {output}")
        return _to_report(
            said,
            ignored,
            result.note or f"pytest ended early, with exit code {result.exit_code}",
            output,
        )

    def _slot(self) -> asyncio.Semaphore:
        return self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.workers))


def _admitted(
    task: Task, tree: Path, patch: str, reverse: bool, files: list[str]
) -> tuple[Changes, tuple[str, ...]]:
    """The patch without its protected files and with the task's `test_patch`, and the paths that were left out."""
    try:
        new_tests = from_patch(tree, str(task.row.get("test_patch") or ""))
    except PatchError as error:
        raise InfrastructureError(
            f"{task.instance_id}: its test_patch does not apply ({error})."
        ) from error
    changes = from_patch(tree, patch, reverse=reverse)
    if ignored := protected_paths(tree, changes, files, ()):
        with suppress(
            PatchError
        ):  # A task can be graded without a true fix. `tasks check` reports it.
            ignored = protected_paths(
                tree, changes, files, from_patch(tree, task.patch, reverse=task.use_patch)
            )
    ignored |= changes.keys() & new_tests.keys()
    return {**{path: changes[path] for path in changes.keys() - ignored}, **new_tests}, tuple(
        sorted(ignored)
    )


def _signed_lines(shell: Shell, key: str) -> Iterator[tuple[str, Any]]:
    try:
        lines = shell.files.read("/tmp/grading/report", _MAX_REPORT_BYTES).splitlines()
    except OSError:  # The code under test removed or bloated it, which passes no test.
        return
    for signature, _, line in (line.partition(b" ") for line in lines if line):
        if signature == hmac.new(key.encode(), line, "sha256").hexdigest().encode():
            yield tuple(json.loads(line))


def _to_report(
    said: list[tuple[str, Any]], ignored: tuple[str, ...], stopped_for: str, output: str
) -> Report:
    outcomes, canaries = {}, []
    for kind, value in said:
        if kind == "collected":
            outcomes = dict.fromkeys(value, "unfinished")
        elif kind == "canary":
            canaries.append(value)
        elif value is not None:
            outcomes[value] = kind
    rigged = "passed" in canaries or ("passed" in outcomes.values() and not canaries)
    void = "a test that must fail did not, so the results can't be trusted" if rigged else ""
    return Report(
        outcomes, ignored, "" if ("finished", None) in said else stopped_for, void, output
    )
