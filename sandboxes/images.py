"""OCI images as the roots of sandboxes.

Each is fetched by skopeo and unpacked by umoci once, and then only read. No daemon is involved.
"""

import functools
import hashlib
import json
import logging
import math
import os
import re
import subprocess
import time
from pathlib import Path

from sandboxes.census import is_whole, record_census
from sandboxes.errors import SandboxError
from sandboxes.files import discard, locked, staged
from sandboxes.programs import find_program
from sandboxes.roots import Root, python_variables

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w./:@+-]{0,254}")
_MOUNTED_BY_SANDBOX = {"dev", "proc", "run", "sys", "testbed", "tmp"}
# SWE-smith's and SWE-bench's images activate this in root's .bashrc, which is never read here.
_CONDA_ENVIRONMENT = "opt/miniconda3/envs/testbed/bin"
_RECOUNT_SECONDS = 600  # An image has too many files to count them for each episode.
_BUILD_PRODUCT = re.compile(r"(?!build/|\.).*(\.so|\.egg-info/[^/]+|(^|/)_?version\.py)")


class Images:
    """A cache of unpacked images in `folder`. `source` is a skopeo address with `{image}` in it."""

    def __init__(self, source: str, folder: Path) -> None:
        self._source = source
        self._folder = folder
        self._counted_at: dict[Path, float] = {}

    def check(self, name: str) -> None:
        """Refuse a bad name, or a missing program, without fetching anything."""
        if not _NAME.fullmatch(name):
            raise SandboxError(f"{name[:80]!r} is not an image name. Check the task's image_name.")
        if not self._place(name).exists():
            find_program("skopeo")
            find_program("umoci")

    def root(self, name: str, tree: Path) -> Root:
        """The image as the root around `tree`. It is fetched on first use.

        The image's own /testbed holds the unbroken code and its history, so only its build products
        are kept.
        """
        self.check(name)
        place = self._place(name)
        try:
            if not self._is_whole(place):
                with locked(place.with_suffix(".lock")):
                    if not self._is_whole(place):  # Another process may have been first.
                        self._unpack(name, place)
            files = place / "rootfs"
            process = json.loads((place / "config.json").read_text())["process"]
            mounts = _top_level_mounts(files)
        except OSError as error:
            raise SandboxError(
                f"Can't use the image {name}: {error}. {self._folder} needs free space."
            ) from error
        variables = dict(entry.partition("=")[::2] for entry in process.get("env", ()))
        folders = [f"/{_CONDA_ENVIRONMENT}"] if (files / _CONDA_ENVIRONMENT).is_dir() else []
        programs = ":".join([*folders, variables.pop("PATH", "/usr/local/bin")])
        ours = python_variables(tree)
        theirs = variables.get("PYTHONPATH")
        if theirs:
            ours["PYTHONPATH"] += f":{theirs}"
        prebuilt = {
            path: file
            for path, file in _build_products(files).items()
            if not os.path.lexists(tree / path)
        }
        # Given a locale that it lacks, bash would put a warning before every output.
        locale = Root.locale if any(files.glob("usr/lib/locale/C.*")) else "C"
        variables |= ours
        return Root(mounts, programs, variables, whole=True, prebuilt=prebuilt, locale=locale)

    def _place(self, name: str) -> Path:
        address = self._source.replace("{image}", name)
        return self._folder / hashlib.sha256(address.encode()).hexdigest()[:32]

    def _is_whole(self, place: Path) -> bool:
        now = time.monotonic()
        if place.exists() and now - self._counted_at.get(place, -math.inf) < _RECOUNT_SECONDS:
            return True
        if not is_whole(place, place / "rootfs"):
            return False
        self._counted_at[place] = now
        return True

    def _unpack(self, name: str, place: Path) -> None:
        address = self._source.replace("{image}", name)
        if place.exists():
            logger.warning("The image in %s may have lost files. It is fetched again.", place)
            discard(place)
        logger.info("Unpacking the image %s", address)
        with staged(place) as folder:
            # The layout's path is relative, because both programs split these arguments at a colon.
            copy = ("copy", "--quiet", "--", _absolute(address), "oci:layout:image")
            unpack = ("unpack", "--rootless", "--image", "layout:image", "bundle")
            _run(name, folder.parent, "skopeo", *copy)
            _run(name, folder.parent, "umoci", *unpack)
            for part in ("rootfs", "config.json"):
                (folder.parent / "bundle" / part).rename(folder / part)
            record_census(folder, folder / "rootfs")


def _top_level_mounts(files: Path) -> list[str]:
    """bubblewrap arguments that show an unpacked image at /."""
    mounts = []
    for entry in sorted(files.iterdir()):
        if entry.name in _MOUNTED_BY_SANDBOX:
            continue
        if entry.is_symlink():
            mounts += ["--symlink", str(entry.readlink()), f"/{entry.name}"]
        else:
            mounts += ["--ro-bind", str(entry), f"/{entry.name}"]
    return mounts


def _absolute(address: str) -> str:
    transport, _, rest = address.partition(":")
    is_path = transport in ("oci", "oci-archive", "docker-archive", "dir")
    return f"{transport}:{Path(rest).expanduser().absolute()}" if is_path else address


def _run(image: str, folder: Path, program: str, *arguments: str) -> None:
    command = [str(find_program(program)), *arguments]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, umask=0o022
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-400:]
        raise SandboxError(
            f"{program} can't get the image {image} ({reason}). "
            "Check its name and sandbox.images (--images), "
            "or turn images off to use a Python environment."
        )


@functools.cache
def _build_products(files: Path) -> dict[str, Path]:
    testbed = files / "testbed"
    if testbed.is_symlink():
        return {}
    paths = (Path(parent, name) for parent, _, names in os.walk(testbed) for name in names)
    found = {str(path.relative_to(testbed)): path for path in paths if not path.is_symlink()}
    return {name: path for name, path in found.items() if _BUILD_PRODUCT.fullmatch(name)}
