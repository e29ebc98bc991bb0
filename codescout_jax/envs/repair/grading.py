"""Grading a patch: a fresh sandbox, the task's own tests, and a signed result for each test."""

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
_VERDICTS_KEPT = 1024

_SlotsByLoop = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]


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
        """Those of `tests` that passed.

        An id that was cut at its first space stands for all the tests that begin so.
        """
        by_id = defaultdict(set)
        for name, outcome in self.outcomes.items():
            by_id[name if name in tests else name.split()[0]].add(outcome)
        good = {"passed", "xfailed"} if or_xfailed else {"passed"}
        return {test for test in tests if by_id[test] and by_id[test] <= good}


class Grader:
    """Runs a task's tests on a patch.

    At most `workers` runs go at once, by default one a core, so that load causes no timeouts.
    """

    def __init__(
        self, workspaces: Workspaces, settings: RepairSettings, workers: int | None = None
    ) -> None:
        self.workspaces = workspaces
        self._settings = settings
        self.workers = workers or len(os.sched_getaffinity(0))
        self._slots: _SlotsByLoop = WeakKeyDictionary()
        self._verdicts: dict[tuple[Task, bytes], Verdict] = {}
        self._gradable: set[Task] = set()

    async def grade(self, task: Task, patch: str) -> Verdict:
        """The patch's verdict. Equal patches, of which most groups have some, share one run."""
        tests = named_tests(task)
        names = tests.to_fix | tests.to_keep
        key = task, hashlib.sha256(repr((tests, patch)).encode()).digest()
        async with self._slot():
            known = self._verdicts.get(key)
            if known:
                return known
            report = await self._run(task, patch, names, reverse=False)
            if not (report.outcomes or report.void or report.cut_short):
                await self._check_gradable(task, names)
        if report.void:
            return Verdict(ignored=report.ignored, void=report.void)
        fixed = report.passing(tests.to_fix)
        kept = report.passing(tests.to_keep, or_xfailed=True)
        verdict = Verdict(
            progress=len(fixed) / len(tests.to_fix) if tests.to_fix else 0.0,
            maintenance=len(kept) / len(tests.to_keep) if tests.to_keep else 1.0,
            not_passed=(*sorted(tests.to_fix - fixed), *sorted(tests.to_keep - kept)),
            ignored=report.ignored,
            cut_short=report.cut_short,
        )
        if not report.cut_short:
            oldest_first = [*self._verdicts.items(), (key, verdict)]
            self._verdicts = dict(oldest_first[-_VERDICTS_KEPT:])
        return verdict

    async def run(
        self, task: Task, patch: str, tests: Collection[str] | None, *, reverse: bool = False
    ) -> Report:
        """Run the tests anew, with no stored verdict. With no `tests`, all that pytest finds."""
        async with self._slot():
            return await self._run(task, patch, tests, reverse)

    async def _check_gradable(self, task: Task, tests: Collection[str]) -> None:
        """A patch is to blame for missing tests only if pytest finds them with the true fix."""
        if task.patch and task not in self._gradable:
            report = await self._run(task, task.patch, tests, reverse=task.use_patch)
            if not report.outcomes:
                raise InfrastructureError(
                    f"{task.instance_id}: pytest finds none of its tests, even with the true fix. "
                    "They need pytest's ids, and their imports in the image or in sandbox.python. "
                    f"{report.void or report.output[-500:]}"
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
            request = {
                "key": key,
                "own_modules": sorted(own_modules(shell.tree)),
                "files": files,
                "tests": None if tests is None else sorted(tests),
            }
            try:
                await shell.put("/tmp/grading/run_tests.py", _PROGRAM)
                await shell.put("/tmp/grading/request.json", json.dumps(request).encode())
            except OSError as error:
                raise InfrastructureError(
                    f"Can't set up the tests ({error}). Raise sandbox.scratch_mb."
                ) from error
            result = await shell.run(_COMMAND)
            events = list(_signed_lines(await _read_report(shell), key))
        output = result.render()[-2000:]
        # `_STARTED` is printed before any of the repository's code runs, so a patch can't pose as
        # a broken machine.
        if _STARTED not in result.output and not (result.truncated or events):
            raise InfrastructureError(f"{task.instance_id}: the tests can't start: {output}")
        stopped_for = result.note or f"pytest ended early, with exit code {result.exit_code}"
        return _to_report(events, ignored, stopped_for, output)

    def _slot(self) -> asyncio.Semaphore:
        return self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.workers))


def _admitted(
    task: Task, tree: Path, patch: str, reverse: bool, files: list[str]
) -> tuple[Changes, tuple[str, ...]]:
    """The changes to apply, and the protected paths that were left out of them.

    The changes are those of the patch and of the task's `test_patch`.
    """
    try:
        new_tests = from_patch(tree, str(task.row.get("test_patch") or ""))
    except PatchError as error:
        raise InfrastructureError(
            f"{task.instance_id}: its test_patch does not apply ({error})."
        ) from error
    changes = from_patch(tree, patch, reverse=reverse)
    ignored = protected_paths(tree, changes, files, ())
    if ignored:
        # A task can be graded even if its true fix does not apply. `tasks check` reports that.
        with suppress(PatchError):
            true_fix = from_patch(tree, task.patch, reverse=task.use_patch)
            ignored = protected_paths(tree, changes, files, true_fix)
    ignored |= changes.keys() & new_tests.keys()
    allowed = {path: changes[path] for path in changes.keys() - ignored}
    return {**allowed, **new_tests}, tuple(sorted(ignored))


async def _read_report(shell: Shell) -> list[bytes]:
    try:
        return (await shell.get("/tmp/grading/report", _MAX_REPORT_BYTES)).splitlines()
    except OSError:  # The code under test removed or bloated it, which passes no test.
        return []


def _signed_lines(lines: list[bytes], key: str) -> Iterator[tuple[str, Any]]:
    for signature, _, line in (line.partition(b" ") for line in lines if line):
        if signature == hmac.new(key.encode(), line, "sha256").hexdigest().encode():
            yield tuple(json.loads(line))


def _to_report(
    events: list[tuple[str, Any]], ignored: tuple[str, ...], stopped_for: str, output: str
) -> Report:
    outcomes = {}
    canaries = []
    for kind, value in events:
        if kind == "collected":
            outcomes = dict.fromkeys(value, "unfinished")
        elif kind == "canary":
            canaries.append(value)
        elif value is not None:
            outcomes[value] = kind
    rigged = "passed" in canaries or ("passed" in outcomes.values() and not canaries)
    void = "a test that must fail did not, so the results can't be trusted" if rigged else ""
    cut_short = "" if ("finished", None) in events else stopped_for
    return Report(outcomes, ignored, cut_short, void, output)
