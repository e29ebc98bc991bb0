"""Failures of repositories and sandboxes."""


class SandboxError(Exception):
    """A repository or a sandbox could not be made or used. The message names the cause and cure."""
