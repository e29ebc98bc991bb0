"""Run each comparison, and check that both sides computed the same thing.

The results go to benchmarks/out/results.json.
"""

import functools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from codescout_jax.config.data import RepoSettings
from codescout_jax.runtime.devices import trainer_environment

ROOT = Path(__file__).parents[1]
OUT = ROOT / "benchmarks" / "out"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LITE = "adityasoni17/SWE-bench_Lite-code-search:test"
PYTHONS = {
    "torch_peers": ROOT / ".venv-trl/bin/python",
    "trl_step": ROOT / ".venv-trl/bin/python",
    "llama_peer": ROOT / ".venv-trl/bin/python",
    "tunix_peer": ROOT / ".venv-tunix/bin/python",
}

SUMMARY = "{name}: {ours:.3g} {unit}, against {peer:.3g} ({peer_name}): {ratio:.2f}×"

Result = dict[str, Any]


@functools.cache
def measure(side: str, job: str, **arguments: Any) -> Result:
    """Run a job of the module `benchmarks.SIDE` in a process of its own, on the CPU."""
    out = OUT / "last.json"
    log = OUT / "last.log"
    python = PYTHONS.get(side, sys.executable)
    command = [python, "-m", f"benchmarks.{side}", job, json.dumps(arguments), out]
    environment = os.environ | trainer_environment(os.environ)  # For the compilation cache.
    environment |= {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with log.open("w") as file:
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    if done.returncode:
        raise click.ClickException(f"{side} {job} failed. Its output is in {log}.")
    result = json.loads(out.read_text())
    shown = {key: value for key, value in result.items() if "check" not in key}
    click.echo(f"  {side} {job} {arguments}: {shown}", err=True)
    return result


def row(
    name: str,
    ours: float,
    peer: float,
    peer_name: str,
    unit: str = "s",
    *,
    more_is_better: bool = False,
) -> Result:
    """One line of the results. A ratio over 1 means that ours is better."""
    ratio = ours / peer if more_is_better else peer / ours
    return {
        "name": name,
        "ours": ours,
        "peer": peer,
        "peer_name": peer_name,
        "unit": unit,
        "ratio": ratio,
    }


def _same_norms(ours: list[float], theirs: list[float]) -> bool:
    """The gradient norm of every update, so the later ones check the optimizer too."""
    return all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(ours, theirs, strict=True))


def _mostly_the_same(ours: list[Any], theirs: list[Any]) -> bool:
    """Token for token, in three sequences of four. Rounding may tip a close call in the others."""
    return fmean(a == b for a, b in zip(ours, theirs, strict=True)) >= 0.75


def against(
    name: str,
    ours: Result,
    peers: dict[str, Result],
    same: Callable[[Any, Any], bool] = _same_norms,
) -> Result:
    """Every setting of the peer must agree with us, and its fastest is the one that counts."""
    for peer_name, peer in peers.items():
        if not same(ours["check"], peer["check"]):
            both = OUT / "disagreement.json"
            both.write_text(json.dumps({"ours": ours["check"], "peer": peer["check"]}))
            raise click.ClickException(
                f"{name}: {peer_name.format(**peer)} computed something else than we did. "
                f"Both results are in {both}."
            )
    late = ours.get("late_compilations")
    if late:
        raise click.ClickException(f"{name}: {late} programs compiled after the first update.")
    peer_name, peer = min(peers.items(), key=lambda item: item[1]["seconds"])
    return row(name, ours["seconds"], peer["seconds"], peer_name.format(**peer))


def grpo_update() -> Iterator[Result]:
    """A GRPO update against TRL's, and against the machine's peak rate for a product."""
    ours = measure("ours", "update", model=MODEL, kind="grpo")
    peers = {}
    for size in (1, 2):
        peer = measure("torch_peers", "grpo", model=MODEL, micro_batch=size)
        peers[f"TRL {{version}}, micro-batch {size}"] = peer
    yield against("grpo_update", ours, peers)
    ours_rates = measure("ours", "peak")
    torch_rates = measure("torch_peers", "peak")
    share = 100 * ours["flops_per_second"] / ours_rates["flops_per_second"]
    yield row("share_of_matmul_peak", share, 70, "the aim", "%", more_is_better=True)
    rates = {"matmul_peak": "flops_per_second", "matmul_mean": "mean_flops_per_second"}
    for name, key in rates.items():
        pair = (ours_rates[key] / 1e9, torch_rates[key] / 1e9)
        yield row(name, *pair, "torch", "GFLOP/s", more_is_better=True)


def sft_update() -> Iterator[Result]:
    """An SFT update against TRL's, padded and packed."""
    settings = {
        "micro-batch 1": (1, False),
        "micro-batch 2": (2, False),
        "packed in twos": (2, True),
    }
    peers = {}
    for label, (size, packed) in settings.items():
        peer = measure("torch_peers", "sft", model=MODEL, micro_batch=size, packed=packed)
        peers[f"TRL {{version}}, {label}"] = peer
    yield against("sft_update", measure("ours", "update", model=MODEL, kind="sft"), peers)


def forked_update() -> Iterator[Result]:
    """A session that rewrites its history: the forest against our step with no shared prefix."""
    ours = measure("ours", "update", model=MODEL, kind="forked")
    layouts = {"forked_update": "one row a call", "forked_update_packed": "calls side by side"}
    for name, layout in layouts.items():
        peer = measure("ours", "update", model=MODEL, kind="forked", layout=layout)
        yield against(name, ours, {f"our step, {layout}": peer})


def rollout() -> Iterator[Result]:
    """The built-in engine against transformers' `generate`, on episodes of three turns."""
    settings = {"batched generate": False, "batched generate with its cache kept": True}
    peers = {}
    for label, keep_cache in settings.items():
        peer = measure("torch_peers", "rollout", model=MODEL, keep_cache=keep_cache)
        peers[f"transformers {{version}}, {label}"] = peer
    ours = measure("ours", "sample", model=MODEL, work="rollout")
    yield against("rollout", ours, peers, same=list.__eq__)


def decode() -> Iterator[Result]:
    """The built-in engine against llama.cpp's server, on 16 streams."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.gguf"
        measure("llama_peer", "write_gguf", model=MODEL, path=path)
        peers = {}
        for flash in ("on", "off"):
            peer = measure("llama_peer", "decode", path=path, flash=flash)
            peers[f"llama.cpp {{version}}, flash attention {flash}"] = peer
    ours = measure("ours", "sample", model=MODEL, work="decode")
    yield against("decode", ours, peers, same=_mostly_the_same)


def _same_steps(ours: list[Any], theirs: list[Any]) -> bool:
    """Each step's episodes mostly agree. Some agree wholly, and then so do their gradients."""
    norms = []
    for (episodes, norm), (their_episodes, their_norm) in zip(ours, theirs, strict=True):
        if not _mostly_the_same(episodes, their_episodes):
            return False
        if episodes == their_episodes and norm:
            norms.append((norm, their_norm))
    return bool(norms) and _same_norms(*map(list, zip(*norms, strict=True)))


def rl_step() -> Iterator[Result]:
    """Whole steps on real issues, rollouts with tools and then the update, against TRL's."""
    options = click.get_current_context().params
    shared = {"folder": str(OUT / "rl_step"), "repos": options["repos"]}
    measure("rl_step", "prepare", tasks=options["tasks"], **shared)
    ours = measure("rl_step", "ours", **shared)
    peers = {}
    for size in (1, 4):
        peer = measure("trl_step", "run", tasks=tuple(ours["tasks"]), micro_batch=size, **shared)
        peers[f"TRL {{version}}, micro-batch {size}"] = peer
    yield against("rl_step", ours, peers, same=_same_steps)
    name, leanest = min(peers.items(), key=lambda item: item[1]["peak_gib"])
    peer_name = name.format(**leanest)
    yield row("rl_step_memory", ours["peak_gib"], leanest["peak_gib"], peer_name, "GiB")


def tunix_update() -> Iterator[Result]:
    """A GRPO update against Tunix's, on a random Qwen3."""
    with tempfile.TemporaryDirectory() as model:
        measure("torch_peers", "write_qwen3", folder=model)
        peers = {}
        for size in (1, 2):
            peer = measure("tunix_peer", "grpo", model=model, micro_batch=size)
            peers[f"Tunix {{version}}, micro-batch {size}"] = peer
        yield against("tunix_update", measure("ours", "update", model=model, kind="grpo"), peers)


def sandbox_start() -> Iterator[Result]:
    """Starting eight sandboxes against making eight clones, and the time of one command."""
    found = measure("systems", "sandbox")
    clone = {"seconds": found["clone_seconds"], "check": found["clone_check"]}
    peers = {"git clone, checkout and apply": clone}
    for name, key in (("sandbox_start", "new_seconds"), ("sandbox_start_cached", "cached_seconds")):
        ours = {"seconds": found[key], "check": found["check"]}
        yield against(name, ours, peers, same=str.__eq__)
    yield row("sandbox_command", 1000 * found["command_seconds"], 10, "the limit", "ms")


def staleness() -> Iterator[Result]:
    """A run that may sample four updates ahead, against a synchronous one."""
    ahead = measure("staleness", "run", staleness=4)
    in_step = measure("staleness", "run", staleness=0)
    if ahead["staleness_max"] > 4 or in_step["staleness_max"]:
        raise click.ClickException("policy/staleness_max passed rollout.max_staleness.")
    yield against("staleness_4", ahead, {"staleness 0": in_step}, same=list.__eq__)


def packing() -> Iterator[Result]:
    """The time to pack a large update, and each recipe's share of padding."""
    yield row("packing", measure("systems", "packing")["seconds"], 1, "the limit")
    for recipe, share in measure("systems", "padding").items():
        yield row(f"padding_{recipe}", 100 * share, 10, "the limit", "%")


def growth() -> Iterator[Result]:
    """How time and memory grow at ten times the usual size."""
    for name, factors in measure("systems", "growth").items():
        for cost, factor in factors.items():
            yield row(f"{cost}_at_10x_{name}", factor, 10, "linear growth", "×")
    for name, factor in measure("scaling", "steps").items():
        yield row(f"step_at_10x_{name}", factor, 10, "linear growth", "×")


BENCHMARKS = {
    one.__name__: one
    for one in (
        grpo_update,
        sft_update,
        forked_update,
        rollout,
        decode,
        rl_step,
        sandbox_start,
        tunix_update,
        staleness,
        packing,
        growth,
    )
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--tasks", default=LITE, help="For rl_step: SWE-bench Lite, with `file_changes`.")
@click.option("--repos", default=RepoSettings().source, help="For rl_step: as repos.source.")
def main(names: tuple[str, ...], **options: str) -> None:
    """Run all the benchmarks, or those named. Keep the machine otherwise idle."""
    OUT.mkdir(exist_ok=True)
    results = []
    for name in names or BENCHMARKS:
        for result in BENCHMARKS[name]():
            results.append(result)
            click.echo(SUMMARY.format(**result))
            (OUT / "results.json").write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
