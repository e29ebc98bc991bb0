"""Git repositories by name, and snapshots of their files. Safe across threads and processes."""

import logging
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from sandboxes.errors import SandboxError
from sandboxes.files import locked, staged
from sandboxes.folders import commit_files, source_files
from sandboxes.git import GitError, git
from sandboxes.snapshots import Snapshots

logger = logging.getLogger(__name__)

_LAYOUT = "v1"  # Each version of the cache's layout has its own folder, so none misreads another's.
_NAME_PART = r"(?!\.\.?(?:/|$))[A-Za-z0-9_.][A-Za-z0-9_.-]{0,149}"
_REPO = re.compile(f"{_NAME_PART}/{_NAME_PART}")
_SWE_SMITH = re.compile(r"swesmith/(?P<owner>.+?)__(?P<name>.+)\.(?P<commit>[0-9a-f]{7,40})")
_REVISION = re.compile(r"\w[\w./+~^-]{0,249}")
_COMMIT_ID = re.compile(r"[0-9a-f]{7,64}")
_BRANCHES_AND_TAGS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
_LOOKUPS_AT_ONCE = 16


class Repositories:
    """Finds repositories by `owner/name`, and lends snapshots of their commits.

    `source` is a URL with `{repo}` in it, which is mirrored into the cache, or a folder of
    repositories, which is read in place.
    """

    def __init__(self, source: str, cache_dir: Path | None, cache_bytes: int) -> None:
        if "{repo}" not in source and "://" in source:
            raise SandboxError(
                f"The repository source '{_without_password(source)}' needs {{repo}} where "
                "owner/name goes, as in https://github.com/{repo}.git."
            )
        self._source = source
        self._cache = cache_root(cache_dir)
        self._snapshots = Snapshots(self._cache / "snapshots", cache_bytes)
        self._located: dict[str, tuple[Path, str | None]] = {}
        self._commits: dict[tuple[Path, str], str] = {}
        self._repo_locks: dict[str, threading.Lock] = {}

    def mirror(self, repo: str) -> Path:
        """A git dir, to be read with `git --git-dir`."""
        with self._repo_locks.setdefault(repo, threading.Lock()):
            return self._locate(repo)[0]

    def resolve(self, repo: str, commit: str | None) -> tuple[Path, str]:
        """The git dir and the full commit id. No commit means HEAD."""
        if commit and not _REVISION.fullmatch(commit):
            raise SandboxError(_not_a_commit(commit))
        with self._repo_locks.setdefault(repo, threading.Lock()):
            git_dir, commit_in_name = self._locate(repo)
            revision = commit_in_name or commit or "HEAD"
            found = (
                self._commits.get((git_dir, revision))
                or _find(git_dir, revision)
                or self._fetch(git_dir, revision)
            )
            if not found:
                raise SandboxError(_no_commit(repo, revision, git_dir))
            if _COMMIT_ID.fullmatch(revision):  # Branches move.
                self._commits[git_dir, revision] = found
            return git_dir, found

    def missing(
        self, states: Iterable[tuple[str, str | None]]
    ) -> dict[tuple[str, str | None], str]:
        """Those of these (repo, commit) that are not to be had, each with the reason.

        Nothing is cloned or fetched. A remote is only asked whether it has the repository, so a
        commit that it lacks is not noticed here.
        """
        commits: dict[str, list[str | None]] = defaultdict(list)
        for repo, commit in dict.fromkeys(states):
            commits[repo].append(commit)
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
            found = list(threads.map(self._missing_commits, commits, commits.values()))
        return {
            (repo, commit): reason
            for repo, reasons in zip(commits, found, strict=True)
            for commit, reason in reasons.items()
        }

    @contextmanager
    def snapshot(
        self,
        repo: str,
        commit: str | None,
        patch: str = "",
        owner: int | None = None,
        without: Sequence[str] = (),
    ) -> Iterator[Path]:
        """The commit's files with the patch applied, without history. Never write to them.

        They are shared between all users of the cache. An overlay lets only a file's owner write to
        it, so they can be given to another `owner`.
        """
        with ExitStack() as stack:
            try:
                git_dir, commit_id = self.resolve(repo, commit)
                lease = self._snapshots.lease(git_dir, commit_id, patch, owner, without)
                tree = stack.enter_context(lease)
            except OSError as error:
                raise SandboxError(
                    f"Can't make a snapshot of {repo}: {error}. "
                    "Set repos.cache_dir to a writable folder with space."
                ) from error
            yield tree

    def _missing_commits(self, repo: str, commits: list[str | None]) -> dict[str | None, str]:
        reasons: dict[str | None, str] = {
            commit: _not_a_commit(commit)
            for commit in commits
            if commit and not _REVISION.fullmatch(commit)
        }
        wanted = [commit for commit in commits if commit not in reasons]
        try:
            git_dir, commit_in_name = self._search(repo, clone=False)
            if git_dir.is_relative_to(self._mirrors()):
                return reasons  # What a mirror lacks may yet be fetched.
            revisions = [commit_in_name or commit or "HEAD" for commit in wanted]
            found = _find_all(git_dir, revisions)
        except SandboxError as error:
            return dict.fromkeys(commits, str(error))
        for commit, revision, commit_id in zip(wanted, revisions, found, strict=True):
            if not commit_id:
                reasons[commit] = _no_commit(repo, revision, git_dir)
        return reasons

    def _locate(self, repo: str) -> tuple[Path, str | None]:
        if repo not in self._located:
            self._located[repo] = self._search(repo, clone=True)
        return self._located[repo]

    def _search(self, repo: str, clone: bool) -> tuple[Path, str | None]:
        """The git dir and, if a SWE-smith name fell back to its original, that name's commit.

        Without `clone`, the git dir of a remote repository may not exist yet.
        """
        try:
            return self._open(repo, clone), None
        except SandboxError as missing:
            name = _SWE_SMITH.fullmatch(repo)
            if not name:
                raise
            original = f"{name['owner']}/{name['name']}"
            try:
                git_dir = self._open(original, clone)
            except SandboxError as error:
                raise SandboxError(f"{missing} Its original is no help: {error}") from error
            logger.debug("Using %s at %s, because: %s", original, name["commit"], missing)
            return git_dir, name["commit"]

    def _open(self, repo: str, clone: bool) -> Path:
        if not _REPO.fullmatch(repo):
            raise SandboxError(
                f"{repo[:80]!r} is not a repository name. It must look like owner/name."
            )
        if repo.startswith("local/") and (self._cache / repo).is_dir():
            return self._cache / repo
        if "{repo}" not in self._source:
            return _in_folder(Path(self._source).expanduser().absolute(), repo)
        if repo.startswith("local/"):
            raise SandboxError(
                f"{repo} was made from a folder, and is not in {self._cache}. "
                "Make the tasks again here, "
                "or set repos.source to the folder that holds their repositories."
            )
        git_dir = self._mirrors() / f"{repo}.git"
        if git_dir.exists():
            return git_dir
        if not clone:
            _check_remote(self._url(repo))
            return git_dir
        with locked(git_dir.with_suffix(".lock")):
            if not git_dir.exists():  # Someone else may have cloned it while we waited.
                _clone_bare(self._url(repo), git_dir)
        return git_dir

    def _fetch(self, git_dir: Path, revision: str) -> str | None:
        """Look for a commit that is newer than our mirror, or on no branch.

        A user's own folder is left alone.
        """
        if not git_dir.is_relative_to(self._mirrors()):
            return None
        url = self._url(str(git_dir.relative_to(self._mirrors())).removesuffix(".git"))
        is_full_id = _COMMIT_ID.fullmatch(revision) and len(revision) in (40, 64)
        wanted = (f"{revision}:refs/commits/{revision}",) if is_full_id else _BRANCHES_AND_TAGS
        with locked(git_dir.with_suffix(".lock")):
            found = _find(git_dir, revision)
            if found:
                return found
            # No clean-up: it would repack objects while snapshots are read from them.
            fetch = ("fetch", "--quiet", "--no-auto-gc", "--", url, *wanted)
            try:
                git("--git-dir", git_dir, *fetch, remote=True)
            except GitError as error:
                raise SandboxError(
                    _without_password(f"Can't fetch commit {revision} from {url} ({error}). ")
                    + "Check the task's base_commit and the network."
                ) from None
            return _find(git_dir, revision)

    def _url(self, repo: str) -> str:
        return self._source.replace("{repo}", repo)

    def _mirrors(self) -> Path:
        """A folder for each source, since one name can mean different repositories on two hosts."""
        label = re.sub(r"[^\w.]+", "-", _without_password(self._source))
        return self._cache / "mirrors" / label[-200:]


def register_folder(
    folder: Path, name: str, root: Path | None, cache_dir: Path | None
) -> tuple[str, str]:
    """Commit a plain folder as the subfolder `name` ("" for the top), and return (repo, commit).

    The same files always give the same pair. The repository goes to `root/local/`, or with no root
    into the cache, where `Repositories` finds it whatever its source.
    """
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise SandboxError(f"{folder} is not a folder. Name a folder of source files.")
    if name and any(part in ("", ".", "..", ".git") for part in name.split("/")):
        raise SandboxError(
            f"{name!r} can't name a subfolder. "
            "Give a relative path without dots, such as src/package."
        )
    home = (root.expanduser().resolve() if root else cache_root(cache_dir)) / "local"
    files = sorted(source_files(folder, skip=home))
    if not files:
        raise SandboxError(f"{folder} holds no files. Name a folder of source files.")
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix="~") as scratch:
        git_dir = Path(scratch) / "git"
        try:
            commit = commit_files(git_dir, folder, files, name)
        except GitError as error:
            raise SandboxError(
                f"Can't commit {folder} ({error}). Check that its files are readable."
            ) from error
        label = re.sub(r"[^A-Za-z0-9_]+", "-", name or folder.name).strip("-")[:80] or "folder"
        target = home / f"{label}-{commit[:12]}"
        try:
            git_dir.rename(target)
        except OSError:
            if not _find(target, commit):  # Otherwise the same files were registered before.
                raise
    return f"local/{target.name}", commit


def cache_root(cache_dir: Path | None) -> Path:
    """The folder for this version of the cache, in `cache_dir` or else in the user's cache."""
    return (cache_dir or user_cache_path("codescout-jax")).expanduser().resolve() / _LAYOUT


def _check_remote(url: str) -> None:
    try:
        git("ls-remote", "--heads", "--", url, "HEAD", remote=True)  # Few refs are sent for this.
    except GitError as error:
        raise SandboxError(
            _without_password(f"Can't reach {url} ({error}). ")
            + "Check the name and the network, or set repos.source to a folder of clones."
        ) from None


def _clone_bare(url: str, git_dir: Path) -> None:
    public_url = _without_password(url)
    logger.info("Mirroring %s", public_url)
    try:
        with staged(git_dir) as folder:
            git("clone", "--quiet", "--bare", "--template=", "--", url, folder, remote=True)
            git("--git-dir", folder, "remote", "set-url", "origin", "--", public_url)
    except GitError as error:
        raise SandboxError(
            _without_password(f"Can't clone {url} ({error}). ")
            + "Check the name and the network, or set repos.source to a folder of clones."
        ) from None


def _in_folder(source: Path, repo: str) -> Path:
    for candidate in (source / repo / ".git", source / repo, source / f"{repo}.git"):
        if (candidate / "HEAD").is_file() and (candidate / "objects").is_dir():
            return candidate
        if candidate.name == ".git" and candidate.is_file():  # A linked work tree or a submodule.
            work_tree = candidate.parent
            common = git("--git-dir", candidate, "rev-parse", "--git-common-dir", cwd=work_tree)
            return work_tree / common
    raise SandboxError(
        f"There is no git repository at {source / repo}. Clone it there, or change repos.source."
    )


def _find(git_dir: Path, revision: str) -> str | None:
    """The full id of the commit that `revision` names, if the repository has it."""
    return _find_all(git_dir, [revision])[0]


def _find_all(git_dir: Path, revisions: Sequence[str]) -> list[str | None]:
    try:
        query = "".join(f"{revision}^{{commit}}\n" for revision in revisions).encode()
        answer = git("--git-dir", git_dir, "cat-file", "--batch-check", stdin=query)
    except GitError as error:
        raise SandboxError(
            f"Can't read the repository {git_dir} ({error}). Delete it and clone it again."
        ) from error
    lines = (line.split() for line in answer.splitlines())
    return [found if kind == "commit" else None for found, kind, *_ in lines]


def _not_a_commit(text: str) -> str:
    return f"{text[:80]!r} is not a commit. Give a commit id, a tag or a branch."


def _no_commit(repo: str, revision: str, git_dir: Path) -> str:
    return (
        f"The repository {repo} has no commit {revision} (looked in {git_dir}). "
        "Check the revision or the task's base_commit, "
        "and that the repository has its whole history."
    )


def _without_password(text: str) -> str:
    return re.sub(r"(https?://)[^/@\s]+@", r"\1", text)
