"""From what a runner reported to the standing of each test that a task lists."""

import hmac
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from codescout_jax.envs.repair.runners.id_spellings import spellings

Event = tuple[str, Any]
_OUTCOMES = ("passed", "failed", "skipped", "xfailed")


@dataclass(frozen=True)
class Report:
    """One run of the tests."""

    outcomes: dict[str, str] = field(default_factory=dict)
    """By test, in the order of the run: passed, failed, skipped, xfailed, or unfinished."""
    ignored: tuple[str, ...] = ()
    cut_short: str = ""
    void: str = ""
    output: str = ""
    """The end of what the runner printed. It is for people, and never parsed."""

    def passing(self, tests: Collection[str], *, or_skipped: bool = False) -> set[str]:
        """Those of `tests` that passed, or failed as expected."""
        good = {"passed", "xfailed", *(["skipped"] if or_skipped else [])}
        return {test for test, outcome in self.standing(tests).items() if outcome in good}

    def expected_failures(self, tests: Collection[str]) -> set[str]:
        """Those of `tests` that count as passed only because a failure was expected."""
        strict = {name: own.replace("xfailed", "failed") for name, own in self.outcomes.items()}
        return self.passing(tests) - Report(strict).passing(tests)

    def standing(self, tests: Collection[str]) -> dict[str, str]:
        """The outcome of each of `tests` that was found. Several may share an id.

        As in SWE-bench, pytest's must then all pass, and of another runner's the last one counts.
        """
        listed = set(tests)
        by_id = defaultdict(list)
        inexact = listed - self.outcomes.keys()  # A test of that very name goes before any other.
        for name, outcome in self.outcomes.items():
            for test in {name} & listed or spellings(name) & inexact:
                by_id[test].append((name, outcome))
        standing = {}
        for test, found in by_id.items():
            ran = [outcome for _, outcome in found if outcome != "skipped"] or ["skipped"]
            is_pytests = "\n" not in found[0][0]
            bad = [outcome for outcome in ran if outcome in ("failed", "unfinished")]
            standing[test] = bad[0] if bad and is_pytests else ran[-1]
        return standing


def signed_events(lines: list[bytes], key: str) -> Iterator[Event]:
    """The lines of a report that its runner wrote."""
    for signature, _, line in (line.partition(b" ") for line in lines if line):
        if signature == hmac.new(key.encode(), line, "sha256").hexdigest().encode():
            yield tuple(json.loads(line))


class Tally:
    """The events of a run, and of the further runs that go on past a crash."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}
        self.done: list[str] = []
        """The tests and files that need no other try."""
        self.is_rigged = False
        self.is_finished = False
        self._done_before = 0
        self._busy_with: str | None = None

    def add(self, events: list[Event]) -> None:
        """Take one run's events."""
        self._done_before = len(self.done)
        self._busy_with = None
        canaries = []
        has_passes = False
        for kind, value in events:
            self._busy_with = value if kind in ("loading", "started") else None
            if kind == "collected":
                self.outcomes |= dict.fromkeys(value, "unfinished")
            elif kind == "started":
                self.outcomes[value] = "unfinished"
            elif kind == "canary":
                canaries.append(value)
            elif kind in _OUTCOMES:
                self.outcomes[value] = kind
                self.done.append(value)
                has_passes |= kind != "failed"
        self.is_rigged |= "passed" in canaries or (has_passes and not canaries)
        self.is_finished = ("finished", None) in events

    def get_past_crash(self) -> bool:
        """Blame what ended the interpreter. Returns whether another run could get further."""
        waiting = [test for test, outcome in self.outcomes.items() if outcome == "unfinished"]
        culprits = [self._busy_with] if self._busy_with and self._busy_with not in self.done else []
        # Between tests it may be the last one's clean-up, so the next get one more chance.
        if not culprits and len(self.done) == self._done_before:
            culprits = [test for test in waiting if _home(test) == _home(waiting[0])]
        self.done += culprits
        self.outcomes |= {test: "failed" for test in culprits if test in self.outcomes}
        return len(self.done) > self._done_before and bool(culprits or waiting)


def _home(test: str) -> str:
    """What it shares its set-up with: unittest's class, or pytest's file."""
    return test.split("\n")[0].partition(" (")[2] if "\n" in test else test.partition("::")[0]
