"""From the folders, names and URLs on a command line to one `repos.source` that finds them all."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codescout_jax.config.data import RepoSettings
from codescout_jax.errors import CodeScoutError
from sandboxes.files import staged
from sandboxes.git import GitError, git
from sandboxes.repositories import Repositories

_NAME = r"\w[\w.-]*/\w[\w.-]*?"
_URL = re.compile(r"(?P<host>[a-z+]+://[^/]*/|[\w.-]+@[\w.-]+:)(?P<path>.+?)(?P<git>\.git)?/*")


@dataclass(frozen=True)
class Location:
    """A repository, and how training will find it."""

    source: str | None
    """A `repos.source` without credentials. None is the default one."""
    repo: str
    git_dir: Path
    head: str


def locate(argument: str, source: str | None, revision: str, out: Path) -> Location:
    """Find or clone a folder, a URL, or `OWNER/NAME[@REVISION]` under `source`."""
    name, _, pinned = argument.partition("@")
    is_name = re.fullmatch(_NAME, name, re.ASCII)
    url = _URL.fullmatch(argument)
    if Path(argument).is_dir() and not (source and is_name):
        source, name = _name_folder(Path(argument), out)
    elif url:
        source, name = _name_url(url, out)
    elif is_name:
        revision = pinned or revision
    else:
        raise CodeScoutError(
            f"{_without_credentials(argument)} is not a folder, a URL or OWNER/NAME.",
        )
    settings = RepoSettings()
    cache_bytes = int(settings.cache_gb * 2**30)
    repositories = Repositories(source or settings.source, settings.cache_dir, cache_bytes)
    git_dir, head = repositories.resolve(name, revision)
    return Location(source and _without_credentials(source), name, git_dir, head)


def common_source(locations: Sequence[Location], out: Path) -> str | None:
    """The `repos.source` of them all. If they have none in common, a folder of links in `out`."""
    names = [location.repo for location in locations]
    for name in names:
        if names.count(name) > 1:
            raise CodeScoutError(
                f"Two of the repositories are called {name}. Leave one out, or rename its folder.",
            )
    if len({location.source for location in locations}) == 1:
        return locations[0].source
    for location in locations:
        _link(_links(out) / location.repo, location.git_dir)
    return str(_links(out))


def origin_names(git_dir: Path) -> tuple[str, ...]:
    """What the forges of its `origin` and `upstream` remotes call a clone."""
    keys = r"^remote\.(origin|upstream)\.url$"
    names = []
    settings = git("--git-dir", git_dir, "config", "--get-regexp", keys, also_fine=1)
    for line in settings.splitlines():
        url = _URL.fullmatch(line.partition(" ")[2])
        if url:
            names.append(url["path"])
    return tuple(names)


def _name_folder(folder: Path, out: Path) -> tuple[str, str]:
    """(repos.source, owner/name). If the folder's path can't serve as a name, a link does."""
    folder = Path(os.path.normpath(folder.absolute()))
    repo = f"{folder.parent.name}/{folder.name}"
    if re.fullmatch(_NAME, repo, re.ASCII):
        return str(folder.parent.parent), repo
    repo = f"linked/{_plain(folder.name)}"
    _link(_links(out) / repo, folder)
    return str(_links(out)), repo


def _name_url(url: re.Match[str], out: Path) -> tuple[str, str]:
    """(repos.source, owner/name). A URL that does not end in owner/name is cloned into `out`."""
    shown = _without_credentials(url[0])
    if re.search(r"[?#@]", url["path"]) or (shown != url[0] and not shown.startswith("http")):
        raise CodeScoutError(
            "A repository's URL can hold no query or revision, and a password only with https. "
            "Use --revision, and git's credential helper or an ssh key.",
        )
    parts = re.fullmatch(rf"(.*/)?({_NAME})", url["path"], re.ASCII)
    if parts:
        return f"{url['host']}{parts[1] or ''}{{repo}}{url['git'] or ''}", parts[2]
    repo = f"cloned/{_plain(shown.rpartition('://')[2].removesuffix('.git'))[-100:]}"
    git_dir = _links(out) / repo
    if not git_dir.exists():
        git_dir.parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged(git_dir) as folder:
                git("clone", "--quiet", "--bare", "--template=", "--", url[0], folder, remote=True)
                git("--git-dir", folder, "remote", "set-url", "origin", "--", shown)
        except GitError as error:
            problem = _without_credentials(f"Can't clone {shown} ({error}).")
            raise CodeScoutError(f"{problem} Check the URL and the network.") from None
    return str(_links(out)), repo


def _links(out: Path) -> Path:
    return out.absolute() / "repos"


def _link(link: Path, target: Path) -> None:
    target = target.resolve()
    if target in (link.resolve(), link.resolve() / ".git"):
        return
    if link.exists() and not link.is_symlink():
        raise CodeScoutError(f"{link} is in the way of a link to {target}. Choose another --out.")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name)


def _without_credentials(text: str) -> str:
    """Over HTTP a user name can be a token. Over ssh it is needed, and no secret."""
    text = re.sub(r"(https?://)[^/\s]+@", r"\1", text)
    return re.sub(r"(://[^/:@\s]+):[^/\s]+@", r"\1@", text)
