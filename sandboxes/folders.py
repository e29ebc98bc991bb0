"""A plain folder as a git commit whose id depends on nothing but its files."""

import os
from collections.abc import Iterator
from pathlib import Path

from sandboxes.git import git, init_verbatim
from sandboxes.snapshots import FILE_TIME


def source_files(folder: Path, skip: Path) -> Iterator[bytes]:
    """Relative paths of the files and links in `folder`, without .git, bytecode and `skip`."""

    def walk(parent: Path) -> Iterator[Path]:
        for path in parent.iterdir():
            if path.name in (".git", "__pycache__") or path.suffix == ".pyc" or path == skip:
                continue
            if path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir():
                yield from walk(path)

    return (os.fsencode(path.relative_to(folder)) for path in walk(folder))


def commit_files(git_dir: Path, folder: Path, files: list[bytes], name: str) -> str:
    """Commit `files` under the subfolder `name`, and return the commit id.

    The repository is made if need be. The commit has no parent.
    """
    if not git_dir.exists():
        init_verbatim(git_dir)
    here = ("--git-dir", git_dir, "--work-tree", folder)
    names = b"\0".join(files) + b"\0"
    git(*here, "update-index", "--add", "-z", "--stdin", stdin=names, cwd=folder)
    tree = git(*here, "write-tree")
    (git_dir / "index").unlink()
    if name:
        git(*here, "read-tree", f"--prefix={name}/", tree)
        tree = git(*here, "write-tree")
        (git_dir / "index").unlink()
    identity = {"NAME": "codescout", "EMAIL": "", "DATE": f"{FILE_TIME} +0000"}
    fixed = {
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in identity.items()
    }
    commit = git(*here, "commit-tree", "-m", "Import", tree, variables=fixed)
    git(*here, "update-ref", "HEAD", commit)
    return commit
