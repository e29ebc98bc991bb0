"""Notice that a cached tree has lost files.

Scratch cleaners delete files by their age, and ours are old by design: a snapshot's are dated 2000,
and an image's keep their dates. Some cleaners put the folders' times back, so those tell nothing.
"""

import os
from pathlib import Path

_FILE = "census"


def record_census(entry: Path, tree: Path) -> None:
    """Note in the cache's `entry` what its `tree` holds."""
    (entry / _FILE).write_text(_census(tree))


def is_whole(entry: Path, tree: Path) -> bool:
    """Whether `tree` has as many files and bytes as were recorded."""
    try:
        return (entry / _FILE).read_text() == _census(tree)
    except FileNotFoundError:
        return False


def _census(tree: Path) -> str:
    names = 0
    size = 0
    folders = [str(tree)]
    while folders:
        try:
            with os.scandir(folders.pop()) as children:
                for child in children:
                    names += 1
                    if child.is_dir(follow_symlinks=False):
                        folders.append(child.path)
                    else:
                        size += child.stat(follow_symlinks=False).st_size
        except PermissionError:
            names += 1  # An image may hold folders that are closed to us, and to a cleaner as us.
    return f"version 1: {names} names, {size} bytes"
