"""The route of `cpu_real_issues`: git histories, a warm start from labels, GRPO, then a score."""

import json

import pytest

from codescout_jax.analysis import load_run
from tests.curation.histories import Repo
from tests.evaluation.helpers import cli, cli_json
from tests.training.helpers import Training

# A function, and the word of its body that its issues use.
FUNCTIONS = {"pay": "coupon", "ship": "parcel", "mail": "letter"}
WEEKDAYS = ["Monday", "Tuesday", "Friday", "Sunday"]
SOURCES = {
    "py": "def {name}():\n    return {word} + {version}\n",
    "go": "package app\n\nfunc {name}() int {{\n\treturn {word} + {version}\n}}\n",
}


def make_history(folder, suffix):
    """One file, whose three functions are each fixed four times."""
    versions = dict.fromkeys(FUNCTIONS, 0)

    def files():
        parts = [
            SOURCES[suffix].format(name=name, word=word, version=versions[name])
            for name, word in FUNCTIONS.items()
        ]
        return {
            f"app.{suffix}": parts[0]
            + "".join(part.removeprefix("package app\n") for part in parts[1:])
        }

    repo = Repo(folder, files())
    for day in WEEKDAYS:
        for name, word in FUNCTIONS.items():
            versions[name] += 1
            body = f"Checkout fails for {suffix.upper()} customers when they order late on {day}."
            repo.commit(f"Fix lost {word}\n\n{body}", files())


@pytest.mark.integration
def test_a_scout_is_trained_on_python_and_go_histories_and_scored_beside_bm25(tmp_path):
    for suffix in SOURCES:
        make_history(tmp_path / "repos/shop" / suffix, suffix)
    run_dir = tmp_path / "run"
    overrides = [
        f"run_dir={run_dir}",
        f"repos={{source: {tmp_path}/repos, cache_dir: {tmp_path}/cache}}",
        "data={train: {from_git: [shop/py, shop/go], count: 24}, holdout: 6}",
        "model={path: tiny-random}",
        "env.search_hits=1",
        "sft.epochs=32",
        "sft.batch_size=3",
        "sft.optimizer.lr=1e-2",
        "rollout={groups_per_step: 2, max_turns: 2, context: 1280, max_new_tokens: 160}",
        "trainer={row_tokens: 1280}",
        "steps=2",
    ]
    output = Training("cpu_real_issues", *overrides).finish()
    assert "The teacher wrote 18 episodes, of mean reward 3.00, from 18 tasks." in output

    run = load_run(run_dir)
    assert run.curve("tokens/trained").sum() > 0
    assert run.curve("bm25/f1/function", "eval").tolist() == [1, 1, 1]
    untrained, warm, final = run.curve("f1/file", "eval")
    assert untrained == 0 and warm > 0.5 and final > 0.5

    result = cli_json("eval", "--config", run_dir / "config.yaml")
    assert result["metrics"]["f1/file"]["mean"] == final
    assert result["metrics"]["tools/searches"]["mean"] > 0.5
    predictions = (run_dir / "eval/step-194/predictions.jsonl").read_text().splitlines()
    named = {place["file"] for line in predictions for place in json.loads(line)["locations"]}
    assert named >= {"app.py", "app.go"}
    assert "bm25 on the same tasks: 1.000 / 1.000 / 1.000" in cli("report", run_dir).stdout
