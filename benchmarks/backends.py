"""What sandboxes cost: python -m benchmarks.backends bubblewrap restricted podman ray snapshots

`ray` needs a running cluster.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import LocalizationSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.build import build_env
from codescout_jax.envs.protocol import Env
from codescout_jax.rollout.placement import Placement
from codescout_jax.tasks.task import Locations, Task
from sandboxes.snapshots import Snapshots

TASK = Task("t", "An issue.", "owner/name", gold=Locations(files=frozenset("a")))
CALL = Reply(tool_calls=(ToolCall("terminal", {"command": "cat a"}),))


async def episodes(env: Env, count: int, calls: int) -> str:
    """The median time to open a session, and that of a tool call, one at a time."""
    starts = []
    steps = []
    for _ in range(count):
        began = time.perf_counter()
        async with env.session(TASK) as session:
            starts.append(time.perf_counter() - began)
            for _ in range(calls):
                began = time.perf_counter()
                await session.step(CALL)
                steps.append(time.perf_counter() - began)
    slow = quantiles(steps, n=20)[-1]
    return (
        f"start {median(starts) * 1000:.0f} ms, "
        f"call {median(steps) * 1000:.1f} ms (95% under {slow * 1000:.1f})"
    )


def snapshots(top: Path, head: str) -> None:
    """A new snapshot, in a cache that holds this many entries."""
    for size in (20, 2_000, 20_000):
        folder = top / f"cache-{size}"
        for number in range(size):
            (folder / str(number)).mkdir(parents=True)
            (folder / str(number) / "bytes").write_text("8192")
            (folder / f"{number}.lease").touch()
        for state, cap in (("with room", 2**40), ("full", size * 8192)):
            cache = Snapshots(folder, cap)
            seconds = []
            for number in range(30):
                patch = f"--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+{state} {number}\n"
                began = time.perf_counter()
                with cache.lease(top / "owner/name/.git", head, patch):
                    seconds.append(time.perf_counter() - began)
            print(f"{size} entries, {state}: {median(seconds) * 1000:.0f} ms")


def main(top: Path, names: list[str]) -> None:
    """Print a line for each name."""
    repository = top / "owner/name"
    repository.mkdir(parents=True)
    (repository / "a").write_text("a\n")
    git = ["git", "-C", str(repository), "-c", "user.name=b", "-c", "user.email=b@example.invalid"]
    for step in (["init", "-q"], ["add", "a"], ["commit", "-qm", "a"]):
        subprocess.run([*git, *step], check=True)
    repos = RepoSettings(source=str(top), cache_dir=top / "cache")
    for name in names:
        if name == "snapshots":
            snapshots(top, subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip())
            continue
        is_engine = name in ("docker", "podman", "apptainer")
        section = {"isolation": "container", "engine": name} if is_engine else {"isolation": name}
        sandbox = SandboxSettings.model_validate({} if name == "ray" else section)
        make_env = partial(build_env, LocalizationSettings(), (), repos, sandbox)
        placement = Placement(make_env, "ray" if name == "ray" else "local")
        placement.check([TASK])
        print(f"{name}:", asyncio.run(episodes(placement.env(TASK), 10, 5 if is_engine else 50)))
        placement.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
