"""The failures that the project expects. Anything else is a bug and keeps its traceback."""


class CodeScoutError(Exception):
    """Something the user can put right. The message names the cause and the cure."""


class InfrastructureError(CodeScoutError):
    """A sandbox, repository or server failed.

    That says nothing about the policy, so it never becomes a reward.
    """

    patch: str | None = None
    """The agent's work, if only its grading failed."""


class LastingError(InfrastructureError):
    """One that another attempt would meet again."""


class StoppedError(Exception):
    """A wait was given up because the run was asked to stop."""
