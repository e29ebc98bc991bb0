"""Grading a patch: a fresh sandbox, the task's own tests, and a signed result for each test."""

import asyncio
import hashlib
import json
import os
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from codescout_jax.config.env import RepairSettings
from codescout_jax.envs.repair.protected import own_modules, protected_paths
from codescout_jax.envs.repair.reports import Event, Report, Tally, signed_events
from codescout_jax.envs.repair.suites import held_back, suite_of
from codescout_jax.envs.repair.verdict import Verdict, named_tests
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import InfrastructureError, LastingError
from codescout_jax.tasks.published import NEED_THE_INTERNET
from codescout_jax.tasks.task import Task
from sandboxes.changes import Changes, PatchError, from_patch, read_entries
from sandboxes.protocol import CommandResult
from sandboxes.shell import Shell

_RUNNERS = Path(__file__).with_name("runners")
_COMMAND = (
    "env -u PYTHONPATH PYTHONIOENCODING=utf8 "
    'python3 -s "$TMPDIR/grading/run_tests.py" "$PYTHONPATH"'
)
_STARTED = "Running the tests"
_MAX_REPORT_BYTES = 128 * 2**20
_VERDICTS_KEPT = 1024
MAX_CRASHES = 10

_SlotsByLoop = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]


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
        self._true_xfails: dict[Task, set[str]] = {}

    async def grade(self, task: Task, patch: str) -> Verdict:
        """The patch's verdict. Equal patches, of which most groups have some, share one run."""
        if task.instance_id in NEED_THE_INTERNET and not self._settings.test_network:
            raise LastingError(
                f"{task.instance_id} lists tests that call the internet. "
                "Set env.test_network=true (--test-network) to allow that."
            )
        tests = named_tests(task)
        names = tests.to_fix | tests.to_keep
        key = task, hashlib.sha256(repr((tests, patch)).encode()).digest()
        async with self._slot():
            known = self._verdicts.get(key)
            if known:
                return known
            report = await self._run(task, patch, names, reverse=False)
            if not (report.standing(names) or report.void):
                await self._check_gradable(task, names)
            fixed = report.passing(tests.to_fix) - await self._false_xfails(task, report, names)
        if report.void:
            return Verdict(ignored=report.ignored, void=report.void)
        kept = report.passing(tests.to_keep, or_skipped=True)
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
        """Run the tests anew, with no stored verdict. See `suite_of` for `tests=None`."""
        async with self._slot():
            return await self._run(task, patch, tests, reverse)

    async def _false_xfails(self, task: Task, report: Report, tests: Collection[str]) -> set[str]:
        """A patch can mark any test as expected to fail. The true fix shows which ones are."""
        claimed = report.expected_failures(named_tests(task).to_fix)
        if claimed and task not in self._true_xfails:
            true = await self._run(task, task.patch, tests, reverse=task.use_patch)
            if true.cut_short:
                raise InfrastructureError(
                    f"{task.instance_id}, with its true fix: {true.cut_short}"
                )
            self._true_xfails[task] = true.expected_failures(tests)
        return claimed - self._true_xfails.get(task, set())

    async def _check_gradable(self, task: Task, tests: Collection[str]) -> None:
        """A patch is to blame for missing tests only if they are found with the true fix."""
        if task.patch and task not in self._gradable:
            report = await self._run(task, task.patch, tests, reverse=task.use_patch)
            if not report.standing(tests):
                raise InfrastructureError(
                    f"{task.instance_id}: the run finds none of its tests, even with the true fix. "
                    "Check their ids, and that the image or sandbox.python has their imports. "
                    f"{report.void or report.output[-500:]}"
                )
            self._gradable.add(task)

    async def _run(
        self, task: Task, patch: str, tests: Collection[str] | None, reverse: bool
    ) -> Report:
        """After a crash, the other tests go on in a new sandbox, on the time that is left."""
        seconds = self._settings.test_seconds + self._settings.seconds_per_test * len(tests or ())
        restored = await self._held_back(task)
        network = self._settings.test_network
        open_shell = partial(self.workspaces.shell, task, writable=True, network=network)
        tally = Tally()
        for _ in range(MAX_CRASHES + 1):
            async with open_shell(seconds=seconds) as shell:
                suite = suite_of(task, tests, shell.tree)
                try:
                    changes, new_tests, ignored = await asyncio.to_thread(
                        _admitted, task, shell.tree, patch, reverse, suite.files, restored
                    )
                    await shell.apply({**changes, **new_tests})
                except PatchError as error:
                    return Report(void=f"the patch does not apply ({error})")
                request = {
                    "runner": suite.runner,
                    "command": suite.command,
                    "targets": suite.targets,
                    "tests": None if tests is None else sorted(tests),
                    "done": tally.done,
                    "changed": sorted(changes),
                    "own_modules": sorted(own_modules(shell.tree)),
                }
                began = time.monotonic()
                result, events = await _run_once(task, shell, request)
            seconds -= time.monotonic() - began
            tally.add(events)
            if tally.is_finished or result.timed_out or seconds <= 0 or not tally.get_past_crash():
                break
        stopped_for = result.note or f"the tests ended early, with exit code {result.exit_code}"
        rigged = "a test that must fail did not, so the results can't be trusted"
        return Report(
            tally.outcomes,
            ignored,
            cut_short="" if tally.is_finished else stopped_for,
            void=rigged if tally.is_rigged else "",
            output=result.render()[-2000:],
        )

    async def _held_back(self, task: Task) -> Changes:
        paths = held_back(task)
        if not paths:
            return {}
        async with self.workspaces.snapshot(task) as whole:
            return read_entries(whole, paths)

    def _slot(self) -> asyncio.Semaphore:
        return self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.workers))


async def _run_once(
    task: Task, shell: Shell, request: dict[str, Any]
) -> tuple[CommandResult, list[Event]]:
    key = secrets.token_hex(16)
    try:
        for name in ("run_tests.py", "id_spellings.py", f"with_{request['runner']}.py"):
            await shell.put(f"/tmp/grading/{name}", (_RUNNERS / name).read_bytes())
        await shell.put("/tmp/grading/request.json", json.dumps(request | {"key": key}).encode())
    except OSError as error:
        raise InfrastructureError(
            f"Can't set up the tests ({error}). Raise sandbox.scratch_mb."
        ) from error
    result = await shell.run(_COMMAND)
    events = list(signed_events(await _read_report(shell), key))
    # `_STARTED` is printed before any of the repository's code runs, so a patch can't pose as
    # a broken machine.
    if _STARTED not in result.output and not (result.truncated or events):
        output = result.render()[-2000:]
        raise InfrastructureError(f"{task.instance_id}: the tests can't start: {output}")
    return result, events


def _admitted(
    task: Task, tree: Path, patch: str, reverse: bool, files: Collection[str], restored: Changes
) -> tuple[Changes, Changes, tuple[str, ...]]:
    """The patch's changes that are allowed, the tests to add, and the paths that were left out."""
    try:
        new_tests = {**restored, **from_patch(tree, str(task.row.get("test_patch") or ""))}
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
    return allowed, new_tests, tuple(sorted(ignored))


async def _read_report(shell: Shell) -> list[bytes]:
    try:
        return (await shell.get("/tmp/grading/report", _MAX_REPORT_BYTES)).splitlines()
    except OSError:  # The code under test removed or bloated it, which passes no test.
        return []
