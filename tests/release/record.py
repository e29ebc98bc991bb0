"""Make `stored/` and `surface.json` with the release, commit 0be2972. From the repository's root:

    git worktree add ../release 0be2972
    PYTHONPATH=../release:. .venv/bin/python tests/release/record.py

Never record with newer code to make a test pass: users' runs were written by the release.
`stored/` also holds the inputs: the repository, the tasks and the two configs.
"""

import copy
import json
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import pydantic
from safetensors.numpy import load_file, save_file

from codescout_jax import analysis
from codescout_jax.errors import CodeScoutError
from tests.release import helpers, surface
from tests.release.helpers import CHAT, CHECKOUT, HERE, SAVED_STEP, STORED, codescout

NAMES = {
    "codescout_jax": "locate",
    "codescout_jax.analysis": """load_run load_runs plot_curves config_differences diagnose
        write_report Run Run.curve Run.episodes Run.groups Finding Finding.message""",
    "codescout_jax.chat.messages": "Reply ToolCall",
    "codescout_jax.cli.main": "main",
    "codescout_jax.envs.protocol": """Env Env.check Env.session Session Session.step Session.grade
        Outcome""",
    "codescout_jax.envs.repair.verdict": "Verdict Verdict.resolved",
    "codescout_jax.envs.rewards": "Attempt",
    "codescout_jax.envs.workspace": "Workspaces Workspaces.check Workspaces.shell",
    "codescout_jax.episodes.records": "Ending Group Episode Call",
    "codescout_jax.errors": "CodeScoutError InfrastructureError",
    "codescout_jax.evaluation.results": "compare",
    "codescout_jax.tasks.task": "Task Locations",
}

# Between them, these turn on every section, and give only what is required.
LEAST = {"run_dir": "run", "model": {"path": "tiny-random"}}
CONFIGS = {
    "least": LEAST,
    "optional sections": {
        "run_dir": "run",
        "model": {"path": "m", "lora": {}, "yarn": {"factor": 2.0, "original_context": 4096}},
        "data": {"train": {"inject": ["json"]}, "validation": {"inject": ["email"]}},
        "rewards": [{"fn": "multiturn_reward"}],
        "sft": {},
    },
    "repair": LEAST | {"env": {"kind": "repair"}},
    "external": LEAST | {"env": {"kind": "external"}},
    "own environment": LEAST | {"env": {"kind": "mine:Thing"}},
}


def write_json(path, value):
    """One line for each entry of the second level: short, and a diff still shows what moved."""
    sections = []
    for name, section in value.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in section.items()]
        sections.append(f" {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def make_paths_relative(run):
    """Orbax writes each checkpoint's absolute path into its markers."""
    for marker in run.rglob("commit_success.txt"):
        marker.write_text(marker.read_text().replace(f"{run.resolve().parent}/", ""))


def store(run):
    """Copy a run to `stored/`, with its last checkpoint alone and no host name."""
    kept = STORED / run.name
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(run, kept)
    for step in analysis.load_run(kept).checkpoints[:-1]:
        shutil.rmtree(kept / "checkpoints" / str(step))
    for events in list(kept.glob("tensorboard/*/events.*")):
        events.rename(events.with_name("events.out.tfevents.0.host"))


def record_run(folder):
    run = folder / "run"
    codescout(folder, "train", "--config", "run.yaml")
    make_paths_relative(run)  # Before the evaluation, whose fingerprint covers the markers too.
    codescout(folder, "eval", "--config", "run.yaml", "eval.limit=2")
    store(run)

    report = json.loads(codescout(folder, "report", "run", "--json"))
    shown = json.loads(codescout(folder, *helpers.INSPECT, "--row", "0", "--json"))
    evaluation = json.loads(codescout(folder, *helpers.RESUME_EVALUATION))
    codescout(folder, *helpers.RESUME_RUN)
    assert last_update(run)["groups/no_advantage"] < 2, "The step must have something to learn."
    weights = load_file(run / "export/final/model.safetensors")
    some = {name: array for name, array in weights.items() if "norm" in name or "k_proj" in name}
    save_file(some, STORED / "next_weights.safetensors")
    return {
        "commands": {"report": report, "inspect": shown},
        "evaluation": evaluation,
        "next step": {
            "metrics": last_update(run),
            "sampled": helpers.sampled_ids(analysis.load_run(run), SAVED_STEP + 1),
        },
    }


def last_update(run):
    return [line for line in helpers.metrics(run) if line["stage"] == "rl"][-1]


def record_proxy(folder):
    """The store holds a trained group, a group of one report, an unreported call and a helper."""
    with helpers.serving_proxy(folder) as proxy:
        proxy.wait_for_step(0)
        proxy.ask("/tags/attempt=1/v1/chat/completions", CHAT)
        proxy.ask("/tags/attempt=2/v1/chat/completions", CHAT)
        proxy.ask("/v1/reports", helpers.FIRST_REPORT)
        proxy.ask("/v1/reports", {"id": "r2", "score": 0, "group": "first", "tags": "attempt=2"})
        proxy.wait_for_step(1)
        long = CHAT | {"messages": [{"role": "user", "content": "A shared prefix. " * 20}]}
        proxy.ask("/tags/attempt=3/v1/chat/completions", long)
        proxy.ask("/v1/reports", {"id": "r3", "score": 1, "group": "second", "tags": "attempt=3"})
        receipt = proxy.ask("/v1/chat/completions", long)["id"]
        proxy.ask("/tags/helper/v1/chat/completions", CHAT)
        proxy.process.terminate()
        proxy.process.wait()
    make_paths_relative(folder / "proxy_run")
    store(folder / "proxy_run")

    with helpers.serving_proxy(folder) as proxy:
        proxy.wait_for_step(1)
        expected = {"receipt": receipt, "accounts": proxy.accounts()}
        routes = surface.describe_routes(proxy)
        proxy.finish_second_group(receipt)
    expected["metrics"] = last_update(folder / "proxy_run")
    return expected, routes


def types_in(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from types_in(argument)


def config_keys(section, prefix=""):
    """Every key under a section, with the values that its type names."""
    for name, field in section.model_fields.items():
        types = list(types_in(field.annotation))
        literals = [each for each in types if typing.get_origin(each) is typing.Literal]
        yield prefix + name, [value for each in literals for value in typing.get_args(each)]
        for each in types:
            if isinstance(each, type) and issubclass(each, pydantic.BaseModel):
                yield from config_keys(each, f"{prefix}{name}.")


def record_configs(folder):
    defaults = {}
    for name, given in CONFIGS.items():
        defaults[name] = {"given": given, "resolved": surface.resolve(folder, given)}
    resolved = [entry["resolved"] for entry in defaults.values()]
    covered = {key.replace(".0.", ".") for config in resolved for key in surface.flatten(config)}
    choices = {}
    for key, values in config_keys(type(surface.load_config(folder, LEAST))):
        assert any(f"{other}.".startswith(f"{key}.") for other in covered), key
        for value in values:
            choices[f"{key}={value}"] = config_with(folder, key, value)
    return defaults, choices


def config_with(folder, key, value):
    """The first of CONFIGS that accepts this choice, with the choice made."""
    for given in CONFIGS.values():
        settings = copy.deepcopy(given)
        section = settings
        for part in key.split(".")[:-1]:
            section = section.setdefault(part, {})
        section[key.split(".")[-1]] = [value] if key.endswith("targets") else value
        try:
            surface.resolve(folder, settings)
        except CodeScoutError:
            continue
        return settings
    raise AssertionError(f"No config accepts {key}={value}.")


def record_surface(folder, routes):
    defaults, choices = record_configs(folder)
    recipes = sorted(path.stem for path in CHECKOUT.glob("configs/*.yaml"))
    names = [f"{module}:{name}" for module, text in NAMES.items() for name in text.split()]
    return {
        "commands": surface.describe_commands(),
        "defaults": defaults,
        "choices": choices,
        "recipes": {name: surface.resolve_recipe(folder, name) for name in recipes},
        "routes": routes,
        "names": {name: surface.describe_name(name) for name in names},
    }


def record(folder):
    for name in ("run.yaml", "proxy_run.yaml", "train.jsonl", "validation.jsonl"):
        shutil.copy(STORED / name, folder)
    helpers.build_repository(folder)
    expected = record_run(folder)
    expected["proxy"], routes = record_proxy(folder)
    write_json(STORED / "expected.json", expected)
    write_json(HERE / "surface.json", record_surface(folder, routes))


if __name__ == "__main__":
    if CHECKOUT.resolve() == HERE.resolve().parents[1]:
        sys.exit("Put a checkout of the release first on PYTHONPATH.")
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
