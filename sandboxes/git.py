"""Run git so that it never prompts, and ignores the repository that the caller happens to be in."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from sandboxes.errors import SandboxError

# Git sets these for its hooks. If inherited, they would point our commands at another repository.
_REPOSITORY_VARIABLES = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES"
    r"|COMMON_DIR|NAMESPACE|PREFIX)"
)
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "0",
}
_NO_STALLS = {"GIT_HTTP_LOW_SPEED_LIMIT": "1000", "GIT_HTTP_LOW_SPEED_TIME": "120"}
_NO_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
}


class GitError(SandboxError):
    """Git ran and refused. The message is git's own; the caller adds what it was for."""


def git(
    *args: str | Path,
    stdin: bytes = b"",
    cwd: Path | None = None,
    remote: bool = False,
    variables: Mapping[str, str] | None = None,
    also_fine: int = 0,
) -> str:
    """Run git and return its output. `also_fine` is an exit code, besides 0, that is no failure.

    Only `remote` commands see the user's git config, which holds their credentials and proxies.
    """
    if remote:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not _REPOSITORY_VARIABLES.fullmatch(name)
        }
        batch_ssh = {} if "GIT_SSH" in inherited else {"GIT_SSH_COMMAND": "ssh -o BatchMode=yes"}
        env = _NO_STALLS | batch_ssh | inherited
    else:
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        env |= _NO_USER_CONFIG
    env |= {**_NO_PROMPTS, "LC_ALL": "C", **(variables or {})}
    try:
        done = subprocess.run(
            ["git", *args], input=stdin, capture_output=True, cwd=cwd, env=env, umask=0o022
        )
    except FileNotFoundError as error:
        if error.filename != "git":
            raise
        raise SandboxError(
            "git is not installed. Install it, for example with `apt-get install git`."
        ) from error
    if done.returncode not in (0, also_fine):
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise GitError("; ".join(lines[-4:])[:600] or f"git exited with {done.returncode}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def init_verbatim(git_dir: Path, object_format: str = "sha1") -> None:
    """Make an empty repository that keeps files byte for byte, whatever .gitattributes says."""
    options = ("--quiet", "--bare", "--template=", "--initial-branch=main")
    git("init", *options, f"--object-format={object_format}", git_dir)
    (git_dir / "info").mkdir()
    no_conversions = "* -text -eol -ident -filter -working-tree-encoding\n"
    (git_dir / "info" / "attributes").write_text(no_conversions)
