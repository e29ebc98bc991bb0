"""What a curation command leaves out, counted by reason."""

from collections import defaultdict

from codescout_jax.console import printable


class Drops:
    """The rows or commits that were left out, by reason."""

    def __init__(self) -> None:
        self.by_reason: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, example: str) -> None:
        """Count one. `example` names it, and is shown if it is the first with this reason."""
        self.by_reason[reason].append(example)

    def lines(self) -> list[str]:
        """A line for each reason, the commonest first."""
        ordered = sorted(self.by_reason.items(), key=lambda item: -len(item[1]))
        return [
            printable(f"Dropped {len(examples)}: {reason}. First: {examples[0]}")
            for reason, examples in ordered
        ]
