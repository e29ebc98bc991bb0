"""What a diagnosis says."""

import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One fault of a run: what shows it, and what is likely to cure it."""

    code: str
    evidence: str
    cure: str
    step: int | None = None
    """Where it began, for a fault that has a beginning."""
    checkpoint: int | None = None
    """For a fall of the reward, the last good checkpoint."""

    @property
    def message(self) -> str:
        """The evidence and the cure as one text."""
        return f"{self.evidence} {self.cure}"


def command(*arguments: object) -> str:
    """A `codescout` command that a shell runs as it is printed."""
    return shlex.join(["codescout", *map(str, arguments)])
