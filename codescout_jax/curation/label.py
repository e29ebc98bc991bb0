"""Task rows with `file_changes` computed from their patches."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from codescout_jax.curation.drops import Drops
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.git import read_file
from codescout_jax.tasks.labels import file_level_note, files_left_out, label_patch
from codescout_jax.tasks.patches import UnusablePatchError
from codescout_jax.tasks.read import parse_task
from codescout_jax.tasks.rows import Row
from sandboxes.errors import SandboxError
from sandboxes.repositories import Repositories

logger = logging.getLogger(__name__)


def label_rows(
    rows: Iterable[Row], repositories: Repositories, drops: Drops
) -> Iterator[dict[str, Any]]:
    """The rows that can be labelled, with every other column kept. Old labels are never read."""
    # A clone that failed is not tried again for each of its rows.
    unreachable: dict[str, SandboxError] = {}
    labelled_files: set[str] = set()
    mixed = []
    for row in rows:
        task = parse_task(Row(row.values | {"file_changes": None}, row.place))
        try:
            if task.repo not in unreachable:
                repositories.mirror(task.repo)
        except SandboxError as error:
            unreachable[task.repo] = error
        if task.repo in unreachable:
            cause = unreachable[task.repo]
            drops.add("the repository is not available", f"{task.instance_id}: {cause}")
            continue
        try:
            read = partial(read_file, *repositories.resolve(task.repo, task.base_commit))
            file_changes = label_patch(task.patch, read, task.use_patch)
        except SandboxError as error:
            drops.add("the commit is not available", f"{task.instance_id}: {error}")
        except UnusablePatchError as error:
            drops.add(error.reason, f"{task.instance_id} {error.detail}".strip())
        else:
            labelled_files.update(change["file"] for change in file_changes)
            left_out = files_left_out(task.patch, file_changes)
            if left_out:
                mixed.append(f"{task.instance_id} ({left_out[0]})")
            yield row.values | {"file_changes": file_changes}
    if not labelled_files:
        problem = "No row could be labelled, so nothing was written."
        raise CodeScoutError("\n".join([problem, *drops.lines()]))
    note = file_level_note(labelled_files)
    if note:
        logger.warning(note)
    if mixed:
        logger.warning(
            f"Labelled in Python only, as CodeScout does: {len(mixed)} of the patches, "
            f"which also change another language. First: {mixed[0]}"
        )
