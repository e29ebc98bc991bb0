"""The product where no namespace can be made, as on a rented GPU: as root, and as a plain user."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.sandboxes.like_docker import USER

pytestmark = pytest.mark.integration
PROJECT = Path(__file__).parents[2]


@pytest.fixture(params=["root", "user"])
def inside(request):
    """Runs Python there, in a home of its own."""
    if request.param == "root" and os.geteuid():
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory() as home:
        if request.param == "user" and not os.geteuid():
            os.chown(home, USER, USER)

        def python(*arguments, check=True, **variables):
            own = {"HOME": home, "XDG_CACHE_HOME": f"{home}/cache", "USER": request.param}
            own |= {"DOCKER_HOST": f"unix://{home}/none", "PYTHONPATH": str(PROJECT)}
            if request.param == "user":
                own["JAX_COMPILATION_CACHE_DIR"] = f"{home}/compiled"
            inherited = {key: os.environ[key] for key in os.environ if not key.startswith("PYTEST")}
            launcher = [sys.executable, Path(__file__).with_name("like_docker.py"), request.param]
            done = subprocess.run(
                [*launcher, sys.executable, *arguments],
                cwd=home,
                env=inherited | own | variables,
                capture_output=True,
                text=True,
                timeout=240,
            )
            assert not (check and done.returncode), done.stdout[-4000:] + done.stderr[-4000:]
            return done

        python.home = Path(home)
        python.expected = (
            "restricted (chroot" if request.param == "root" else "restricted (Landlock"
        )
        yield python


CODESCOUT = ("-c", "from codescout_jax.cli.main import main; main()")


def test_doctor_names_the_back_end_and_the_cure_for_bubblewrap(inside):
    findings = json.loads(inside(*CODESCOUT, "doctor", "--json").stdout)
    assert inside.expected in next(own["detail"] for own in findings if own["name"] == "sandbox")
    forced = ("--config", "smoke", "sandbox.isolation=bubblewrap", "--json")
    assert "sandbox.isolation=auto" in inside(*CODESCOUT, "doctor", *forced, check=False).stdout


def test_the_leak_and_cheat_tests_pass(inside):
    files = [
        PROJECT / "tests/sandboxes/test_contract.py",
        PROJECT / "tests/envs/repair/test_rewards.py",
    ]
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={inside.home}/tests"]
    summary = inside("-m", "pytest", *options, *files, SANDBOX_UNDER_TEST="auto").stdout
    assert " passed" in summary and "skipped" not in summary


@pytest.mark.parametrize(
    ("inside", "recipe"), [("root", "smoke"), ("user", "repair_smoke")], indirect=["inside"]
)
@pytest.mark.slow
def test_a_recipe_trains_and_records_the_back_end(inside, recipe):
    # Elsewhere the recipes run whole. Here one step of each stage meets the sandbox.
    short = ["steps=1", "sft.epochs=1", "sft.scripted_tasks=2", "rollout.group_size=2"]
    done = inside(*CODESCOUT, "train", "--config", recipe, "run_dir=run", *short)
    assert f"Sandboxes use {inside.expected}" in done.stdout + done.stderr
    run = inside.home / "run"
    assert (
        inside.expected
        in yaml.safe_load((run / "config.yaml").read_text())["provenance"]["sandbox"]
    )
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [step["episodes/failed"] for step in steps if step["stage"] == "rl"] == [0]
