"""OCI images as the roots of sandboxes. skopeo fetches them, so no daemon is involved.

The cache holds layers and images. A layer has the bytes, and is fetched and unpacked once for all
the images that share it.
"""

import hashlib
import json
import logging
import math
import re
import subprocess
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sandboxes.census import is_whole, record_census
from sandboxes.errors import SandboxError
from sandboxes.files import discard
from sandboxes.identity import add_to_image
from sandboxes.image_contents import read_contents
from sandboxes.image_layers import lay_over, unpack_layer
from sandboxes.programs import find_program
from sandboxes.roots import Root, python_variables
from sandboxes.shelf import Shelf

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w./:@+-]{0,254}")
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
# The published images activate one of these in root's .bashrc, which is never read here.
_ENVIRONMENTS = ("testbed/.venv", "opt/miniconda3/envs/testbed", "opt/conda/envs/testbed")
_RECOUNT_SECONDS = 600  # An image has too many files to count them for each episode.


class Images:
    """A cache of images in `folder`. `source` is a skopeo address with `{image}` in it."""

    def __init__(self, source: str, folder: Path, cap_bytes: int) -> None:
        self.source = source
        self._folder = folder
        self._shelf = Shelf(folder, cap_bytes)
        self._counted_at: dict[Path, float] = {}

    def check(self, name: str) -> None:
        """Refuse a bad name, or a missing program, without fetching anything."""
        check_name(name)
        if not (self._folder / self._key(name) / "layers").exists():
            find_program("skopeo")

    @contextmanager
    def lease(self, name: str, tree: Path | None, withheld: Collection[str] = ()) -> Iterator[Root]:
        """The image as the root around `tree`. It is fetched on first use.

        The image's own /testbed holds the unbroken code and its history, so only its build products
        are kept. Installed copies of that code are hidden.
        """
        self.check(name)
        with ExitStack() as stack:
            try:
                place = stack.enter_context(self._shelf.lease(self._key(name)))
                fetch = partial(self._fetch, name, stack)
                self._shelf.ensure(place, partial(self._is_whole, place), fetch)
                # After the image, so that no layer is evicted before an image that links to it.
                for digest in json.loads((place / "layers").read_text()):
                    stack.enter_context(self._shelf.lease(digest))
                root = _root(place, tree, withheld)
            except OSError as error:
                raise SandboxError(
                    f"Can't use the image {name}: {error}. {self._folder} needs free space."
                ) from error
            yield root

    def _address(self, name: str) -> str:
        transport, _, rest = self.source.replace("{image}", name).partition(":")
        is_path = transport in ("oci", "oci-archive", "docker-archive", "dir")
        return f"{transport}:{Path(rest).expanduser().absolute() if is_path else rest}"

    def _key(self, name: str) -> str:
        return hashlib.sha256(self.source.replace("{image}", name).encode()).hexdigest()[:32]

    def _is_whole(self, place: Path) -> bool:
        if not (place / "layers").exists():
            return False
        now = time.monotonic()
        if now - self._counted_at.get(place, -math.inf) < _RECOUNT_SECONDS:
            return True
        if not is_whole(place, place / "rootfs"):
            return False
        self._counted_at[place] = now
        return True

    def _fetch(self, name: str, leases: ExitStack, folder: Path) -> int:
        address = self._address(name)
        blobs = folder / "download" / "blobs" / "sha256"
        blobs.mkdir(parents=True)
        listed = json.loads(_skopeo(name, folder, "inspect", "--no-tags", "--", address))["Layers"]
        kept = 0
        for digest in map(_hex, listed):
            layer = leases.enter_context(self._shelf.lease(digest))
            if is_whole(layer, layer / "files"):
                (blobs / digest).touch()  # skopeo does not fetch a blob that seems to be there.
                kept += 1
        logger.info("Fetching %s. The cache has %d of its %d layers.", address, kept, len(listed))
        # The layout's path is relative, because skopeo splits it at a colon.
        _skopeo(name, folder, "copy", "--quiet", "--", address, "oci:download:image")

        def read(descriptor: dict[str, Any]) -> Any:
            return json.loads((blobs / _hex(descriptor["digest"])).read_text())

        manifest = read(json.loads((folder / "download/index.json").read_text())["manifests"][0])
        digests = [_hex(layer["digest"]) for layer in manifest["layers"]]
        files = folder / "rootfs"
        files.mkdir()
        files.chmod(0o755)
        size = 4096
        for digest, described in zip(digests, manifest["layers"], strict=True):
            layer = leases.enter_context(self._shelf.lease(digest))
            is_there = partial(is_whole, layer, layer / "files")
            build = partial(_build_layer, blobs / digest, described["mediaType"])
            self._shelf.ensure(layer, is_there, build)
            size += lay_over(layer / "files", files)
        add_to_image(files)
        (folder / "config.json").write_text(json.dumps(read(manifest["config"]).get("config", {})))
        (folder / "layers").write_text(json.dumps(digests))
        discard(folder / "download")
        record_census(folder, files)
        return size


def check_name(name: str) -> None:
    """Refuse what could be taken for an option or a second argument."""
    if not _NAME.fullmatch(name):
        raise SandboxError(f"{name[:80]!r} is not an image name. Check the task's image_name.")


def _root(place: Path, tree: Path | None, withheld: Collection[str]) -> Root:
    files = place / "rootfs"
    config = json.loads((place / "config.json").read_text())
    variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    folders = [f"/{name}/bin" for name in _ENVIRONMENTS if (files / name / "bin").is_dir()]
    programs = ":".join([*folders, variables.pop("PATH", "/usr/local/bin")])
    prebuilt: dict[str, Path] = {}
    hidden: list[Path] = []
    if tree:
        ours = python_variables(tree)
        theirs = variables.get("PYTHONPATH")
        if theirs:
            ours["PYTHONPATH"] += f":{theirs}"
        variables |= ours
        contents = read_contents(files, (place / "layers").stat().st_mtime_ns)
        hidden = contents.installed_copies(tree)
        prebuilt = contents.build_products(tree, withheld)
    workdir = config.get("WorkingDir") or "/"
    return Root(
        image=files,
        programs=programs,
        variables=variables,
        prebuilt=prebuilt,
        hidden=tuple("/" / path.relative_to(files) for path in hidden),
        # Given a locale that it lacks, bash would put a warning before every output.
        locale=Root.locale if any(files.glob("usr/lib/locale/C.*")) else "C",
        workdir=workdir if (files / workdir.lstrip("/")).is_dir() else "/",
    )


def _build_layer(archive: Path, media_type: str, folder: Path) -> int:
    size = unpack_layer(archive, media_type, folder / "files")
    record_census(folder, folder / "files")
    return size


def _hex(digest: str) -> str:
    match = _DIGEST.fullmatch(digest)
    if not match:
        raise SandboxError(f"An image names the blob {digest[:80]!r}, which is no SHA-256 digest.")
    return match[1]


def _skopeo(image: str, folder: Path, *arguments: str) -> bytes:
    command = [str(find_program("skopeo")), *arguments]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-400:]
        raise SandboxError(
            f"skopeo can't get the image {image} ({reason}). "
            "Check its name and sandbox.images (--images), "
            "or turn images off to use a Python environment."
        )
    return done.stdout
