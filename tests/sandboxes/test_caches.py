"""Images share their layers, and caches stay under their caps at a cost that does not grow."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.workspace import Workspaces
from sandboxes.images import Images
from sandboxes.protocol import Limits, Spec
from sandboxes.shelf import Shelf
from tests.sandboxes.engines import ENGINES
from tests.sandboxes.helpers import contents, small_root, write

SITE = "usr/lib/python3/dist-packages"


def use(shelf, key, size=1):
    with shelf.lease(key) as entry:
        shelf.ensure(entry, entry.exists, lambda _: size)


@given(st.lists(st.sampled_from("abcdef"), max_size=20))
def test_a_shelf_keeps_the_most_recently_used(tmp_path_factory, keys):
    folder = tmp_path_factory.mktemp("shelf")
    shelf = Shelf(folder, 3)
    for tick, key in enumerate(keys):
        use(shelf, key)
        os.utime(folder / f"{key}.lease", (tick, tick))  # Finer than the file system's clock.
    latest = list(dict.fromkeys(reversed(keys)))[:3]
    assert {path.parent.name for path in folder.glob("*/bytes")} == set(latest)


@pytest.mark.parametrize("cap", [50, 10**6])
def test_a_new_entry_does_not_list_the_others(tmp_path, monkeypatch, cap):
    shelf = Shelf(tmp_path, cap)
    for number in range(51):
        use(shelf, f"old{number}")
    listed = []
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path, real=real: listed.append(str(path)) or real(path)
        )
    for number in range(40):
        use(shelf, f"new{number}")
    assert listed and str(tmp_path) not in listed


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    """Two images on one base. The second deletes a file, and replaces a folder."""
    top = tmp_path_factory.mktemp("images")
    write(small_root(top / "base"), {"etc/gone": "x", "opt/old/a": "a", f"{SITE}/pkg/a.py": "fix"})
    write(top, {"one/etc/name": "one", "two/etc/name": "two", "fresh/b": "b"})
    steps = ["init --layout layout", "new --image layout:base"]
    steps += ["insert --rootless --image layout:base base /"]
    steps += [
        f"insert --rootless --image layout:base --tag {tag} {tag} /" for tag in ("one", "two")
    ]
    steps += ["insert --rootless --image layout:two --whiteout /etc/gone"]
    steps += ["insert --rootless --image layout:two --opaque fresh /opt/old"]
    steps += ["unpack --rootless --image layout:two reference"]
    for step in steps:
        subprocess.run(["umoci", *step.split()], cwd=top, check=True)
    return top / "layout"


@pytest.mark.integration
def test_a_shared_layer_is_fetched_and_stored_once(layout, tmp_path):
    source = shutil.copytree(layout, tmp_path / "layout")
    images = Images(f"oci:{source}:{{image}}", tmp_path / "cache", 2**40)
    with images.lease("one", None) as one:
        max(source.glob("blobs/*/*"), key=lambda blob: blob.stat().st_size).unlink()
        with images.lease("two", None) as two:
            assert (one.image / "usr/bin/bash").samefile(two.image / "usr/bin/bash")
            ours = {f"etc/{name}": ANY for name in ("hosts", "resolv.conf", "passwd", "group")}
            assert contents(two.image) == contents(layout.parent / "reference/rootfs") | ours
            assert (one.image / "etc/gone").exists()


@pytest.mark.integration
def test_past_the_cap_only_images_in_use_stay(layout, tmp_path):
    images = Images(f"oci:{layout}:{{image}}", tmp_path, 1)
    with images.lease("one", None) as one:
        with images.lease("two", None) as two:
            assert (two.image / "etc/name").read_text() == "two"
        assert not two.image.exists()
        assert (one.image / "usr/bin/bash").exists()
    assert not list(tmp_path.rglob("bash"))


@pytest.mark.integration
@pytest.mark.parametrize("back_end", ["bubblewrap", "restricted", *ENGINES])
def test_a_snapshot_is_edited_inside_an_image(layout, tmp_path, tree, sandbox_settings, back_end):
    section = SandboxSettings(images=f"oci:{layout}:{{image}}", **sandbox_settings(back_end))
    spaces = Workspaces(RepoSettings(cache_dir=tmp_path / "cache"), section)
    if not spaces.isolation.has_own_paths:
        pytest.skip("without root, `restricted` has no images")
    # An overlay needs its owner, which `Workspaces.shell` sees to.
    for path in (tree, *tree.rglob("*")):
        Path(path).chmod(0o777)

    look = f"cat /etc/name >new && cat new README; ls /opt/old; cat /{SITE}/pkg/a.py 2>&-"

    async def main():
        async with spaces.isolation.backend.start(Spec(Limits(), tree, True, "two")) as box:
            return await box.execute(look, 30)

    assert asyncio.run(main()).output == "twohello\nb\n"
