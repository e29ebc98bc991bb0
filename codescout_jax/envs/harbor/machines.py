"""A task's `environment/` as something that a sandbox can start from.

Docker and Podman build a Dockerfile. Without them, we follow one that only copies files.
"""

import io
import json
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter, get_key_val_dictionary

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.harbor import read_text
from sandboxes.roots import SYSTEM_FOLDERS

OLD_PATH = "\0"
"""In a variable's value, the PATH that the sandbox starts with."""

_NO_EFFECT = {"COMMENT", "CMD", "LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL", "SHELL"}
_BUILD = "it needs a build"


class UnplayableError(CodeScoutError):
    """A task's fault. `reason` has the same words for all tasks with that fault."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


@dataclass(frozen=True)
class Machine:
    """With neither `image` nor `build`, it is the environment of `sandbox.python`."""

    image: str | None = None
    build: Path | None = None
    """A folder with a Dockerfile."""
    files: tuple[tuple[Path, str], ...] = ()
    """What to copy in, and where. A relative place is in the working folder."""
    workdir: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    memory_bytes: int = 0
    build_seconds: float = 600


def describe_machine(
    context: Path, image: str | None, *, can_build: bool, has_images: bool
) -> Machine:
    """`image` is the task's `docker_image`, which stands for its Dockerfile, built."""
    dockerfile = context / "Dockerfile"
    if not dockerfile.is_file():
        if not image and has_images:
            raise UnplayableError("it has neither a docker_image nor a Dockerfile")
        files = tuple((entry, entry.name) for entry in sorted(context.glob("*")))
        return Machine(image if has_images else None, files=files)
    if image and has_images:
        return Machine(image)
    if can_build and has_images:
        return Machine(build=context)
    try:
        return _follow(dockerfile, has_images)
    except (ValueError, IndexError) as error:
        raise UnplayableError("its Dockerfile can't be read", str(error)) from error


def _follow(dockerfile: Path, has_images: bool) -> Machine:
    steps = DockerfileParser(fileobj=io.BytesIO(read_text(dockerfile).encode())).structure
    image = None
    workdir = None
    arguments: dict[str, str] = {}
    variables = {"PATH": OLD_PATH}
    files: list[tuple[Path, str]] = []
    for step in steps:
        name = step["instruction"]
        text = step["value"]
        words = WordSplitter(text, arguments, variables)
        if name == "FROM" and image is None:
            image = next(word for word in words.split() if not word.startswith("--"))
        elif name == "WORKDIR":
            workdir = posixpath.join(workdir or "/", words.dequote())
        elif name in ("ENV", "ARG"):
            pairs = get_key_val_dictionary(text, True, arguments, variables)
            (variables if name == "ENV" else arguments).update(pairs)
        elif name == "COPY" and not re.match(r"--(?!chown|link)|<<", text):
            paths = json.loads(text) if text.startswith("[") else list(words.split())
            *sources, target = [path for path in paths if not path.startswith("--")]
            files += _copies(dockerfile.parent, sources, posixpath.join(workdir or "", target))
        elif name not in _NO_EFFECT and (name, text) != ("USER", "root"):
            line = " ".join(step["content"].split())[:60]
            raise UnplayableError(_BUILD, f"{dockerfile.parent.name}/Dockerfile has `{line}`")
    if image is None:
        raise ValueError("it has no FROM")
    return Machine(image if has_images else None, None, tuple(files), workdir, variables)


def _copies(context: Path, sources: list[str], target: str) -> list[tuple[Path, str]]:
    if (context / ".dockerignore").exists():
        raise UnplayableError(_BUILD, "it has a .dockerignore")
    copies = []
    for pattern in (posixpath.normpath(source).lstrip("/") or "." for source in sources):
        found = [context] if pattern == "." else sorted(context.glob(pattern))
        if not found or not all(own.resolve().is_relative_to(context.resolve()) for own in found):
            raise ValueError(f"COPY names {pattern}, which is not in {context.name}/")
        for source in found:
            if source.is_dir():
                inside = sorted(source.iterdir())
                copies += [(entry, posixpath.join(target, entry.name)) for entry in inside]
            elif target.endswith(("/", ".")) or len(sources) > 1 or len(found) > 1:
                copies.append((source, posixpath.join(target, source.name)))
            else:
                copies.append((source, target))
    copies = [(source, posixpath.normpath(place)) for source, place in copies]
    for _, place in copies:
        if place.startswith("/") and place.split("/")[1] in SYSTEM_FOLDERS:
            raise UnplayableError(_BUILD, f"it copies to {place}, which is read-only without one")
    return copies
