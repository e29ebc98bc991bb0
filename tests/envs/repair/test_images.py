"""An episode in an OCI image that umoci builds from local programs, with no registry."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from tenacity import wait_none

from codescout_jax.envs import workspace
from codescout_jax.errors import CodeScoutError, InfrastructureError
from sandboxes.images import Images
from sandboxes.programs import find_program
from tests.envs.repair.helpers import (
    CALC,
    CALC_FIX,
    copy_pytest,
    episode_of,
    make_env,
    shown,
    task_of,
)
from tests.sandboxes.helpers import commit, write

pytestmark = pytest.mark.integration
CONDA = "opt/miniconda3/envs/testbed"


def fill_like_swe_smith(root):
    """Python in the conda environment `testbed` and the unbroken git repository at /testbed."""

    def copy(source, target):
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / target)

    library = root / CONDA / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}"
    unneeded = shutil.ignore_patterns(
        "*-packages",
        "test",
        "config-*",
        "idlelib",
        "*.opt-?.pyc",
        "ensurepip",
        "lib2to3",
        "tkinter",
    )
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=unneeded)
    (library / "site-packages").mkdir()
    copy_pytest(library / "site-packages")
    programs = {
        f"usr/bin/{name}": find_program(name)
        for name in ("bash", "setpriv", "env", "sed", "cat", "ls", "grep")
    }
    programs[f"{CONDA}/bin/python3"] = Path(sys.executable).resolve()
    for target, program in programs.items():
        copy(program, target)
    linked = [*programs.values(), *Path(sysconfig.get_path("stdlib")).glob("lib-dynload/*.so")]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    for arrow, path in set(re.findall(r"(=> )?(/\S+) \(0x", listing)):
        # Without an arrow, it is the loader.
        copy(path, f"{CONDA}/lib/{Path(path).name}" if arrow else path[1:])
    (root / "bin").symlink_to("usr/bin")
    write(root, {"etc/marker": "in the image"})
    write(library / "site-packages", {"calc/__init__.py": "a + b", "calc/fast.so": "compiled"})
    commit(root / "testbed", CALC | {"gone.py": "a + b"})
    write(
        root / "testbed",
        {
            "build/lib/calc.py": "a + b",
            "calc/_version.py": "built",
            "calc/gen/parser.py": "",
            "calc/__pycache__/__init__.pyc": "a + b",
            "elsewhere/calc/__init__.py": "a + b",
        },
    )


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    top = tmp_path_factory.mktemp("image")
    fill_like_swe_smith(top / "root")
    for arguments in (
        "init --layout layout",
        "new --image layout:calc",
        "insert --rootless --image layout:calc root /",
        "config --image layout:calc --config.env GREETING=hello "
        f"--config.env LD_LIBRARY_PATH=/{CONDA}/lib",
    ):
        subprocess.run([find_program("umoci"), *arguments.split()], cwd=top, check=True)
    return top / "layout"


def test_an_episode_runs_and_is_graded_in_an_image(tmp_path, calc, layout):
    source = tmp_path / "layout"
    source.symlink_to(layout)
    row, sandbox = calc | {"image_name": "calc"}, {"images": f"oci:{source}:{{image}}"}
    env = make_env(tmp_path, tmp_path / "no-python-needed", sandbox)
    env.check([task_of(row)])
    look = (
        "cat /etc/marker; echo; echo $GREETING; type -p python3",
        "ls -A . calc",
        "echo > /etc/marker",
        f"grep -rlF 'a + b' /testbed /{CONDA}/lib/*/site-packages/calc",
        "python3 -c 'import getpass, socket as s; "
        'print(getpass.getuser(), s.gethostbyname("localhost"))\'',
    )
    episode = episode_of(env, row, *look, CALC_FIX)
    assert shown(episode)[:2] == [
        f"in the image\nhello\n/{CONDA}/bin/python3",
        ".:\ncalc\ntests\n\ncalc:\n__init__.py\n_version.py\nfast.so\ngen",
    ]
    assert shown(episode)[3:5] == ["[no output; exit code 1]", "sandbox 127.0.0.1"]
    assert "Read-only" in shown(episode)[2]
    assert episode.reward == 1.0 and episode.stats["patch/files"] == 1

    source.unlink()  # It was unpacked once, for every later run.
    assert episode_of(make_env(tmp_path, None, sandbox), row).reward == 0.2


def test_an_image_that_is_not_there_is_never_a_reward(tmp_path, calc, layout, monkeypatch):
    monkeypatch.setattr(workspace, "_CREATION_WAIT", wait_none())
    env = make_env(tmp_path, None, {"images": f"oci:{layout}:{{image}}"})
    with pytest.raises(InfrastructureError, match="skopeo can't get the image other"):
        episode_of(env, calc | {"image_name": "other"})
    with pytest.raises(CodeScoutError, match="not an image name"):
        env.check([task_of(calc | {"image_name": "--help me"})])


def test_an_image_that_a_cleaner_has_been_through_is_unpacked_again(tmp_path, layout):
    def use():
        with Images(f"oci:{layout}:{{image}}", tmp_path / "images", 2**40).lease("calc", tmp_path):
            pass

    use()
    (marker,) = tmp_path.glob("images/*/rootfs/etc/marker")
    marker.unlink()
    use()
    assert marker.read_text() == "in the image"
