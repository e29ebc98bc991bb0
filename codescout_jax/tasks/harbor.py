"""Folders of Harbor tasks as rows. Harbor is the Laude Institute's format for terminal tasks."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.rows import Row

FOLDER = "harbor_task"
DIGEST = "harbor_digest"
EXAMPLES = "harbor-examples"
"""As a data source: the tasks that ship with this package."""

MAX_TEXT_BYTES = 2**20
# The lines that mark a benchmark's text, for filters of training data.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+\s*", re.IGNORECASE)
_LITTER = {".git", "__pycache__", ".DS_Store"}


def harbor_rows(source: str) -> list[Row]:
    """A row for each task in or under the folder `source`. None, if it is something else."""
    top = Path(source).expanduser()
    if source == EXAMPLES and not top.exists():
        top = Path(__file__).with_name("harbor_examples")
    if not source.strip() or not top.is_dir():
        return []
    top = top.resolve()
    rows = []
    for folder in _task_folders(top):
        name = folder.name if folder == top else folder.relative_to(top).as_posix()
        # A task of several steps has none. It is named as such when the tasks are checked.
        has_steps = (folder / "steps").is_dir()
        text = "(In steps.)" if has_steps else read_text(folder / "instruction.md")
        values = {
            "instance_id": name,
            "problem_statement": _CANARY.sub("", text),
            FOLDER: str(folder),
            DIGEST: folder_digest(folder),
        }
        rows.append(Row(values, str(folder / "instruction.md")))
    return rows


def read_text(path: Path) -> str:
    """One of a task's own files, with Unix line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise CodeScoutError(f"{path} is over {MAX_TEXT_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise CodeScoutError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise CodeScoutError(f"Can't read {path}: {error.strerror}.") from error


def folder_digest(folder: Path) -> str:
    """A hash of the names and contents of its files. It is stored, so it must never change."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and _LITTER.isdisjoint(name.parts):
            with path.open("rb") as file:
                digest.update(bytes(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]


def _task_folders(top: Path) -> Iterator[Path]:
    # Links are followed, since that is how people pick a subset.
    seen = set()
    for parent, folders, files in os.walk(top, followlinks=True):
        real = Path(parent).resolve()
        is_new = real not in seen
        seen.add(real)
        is_task = "task.toml" in files or ("instruction.md" in files and "tests" in folders)
        if is_task and is_new:
            yield Path(parent)
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = visible if is_new and not is_task else []
