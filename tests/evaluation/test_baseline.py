"""bm25 in `eval` and `locate`, long issues, and models that meet other tools than they know."""

import json
import subprocess
import sys

import pytest

from codescout_jax.config.load import load_config, recipes
from codescout_jax.evaluation.settings import playing_settings
from codescout_jax.evaluation.subjects import Subject, find_subjects
from tests.evaluation.helpers import (
    RIGHT,
    answer,
    cli,
    cli_json,
    issue_of,
    stand_in,
    task_rows,
    write_config,
)
from tests.sandboxes.helpers import commit, write

LONG = "Refunds vanish\n" + "and so on, " * 5000 + "\nSee `settle_up`."


@pytest.fixture
def config(tmp_path):
    """Four tasks, of which a keyword search solves three."""
    issues = ["A refund is lost", "Refunds fail", "No refund", "The invoice is blank"]
    rows = [
        row | {"problem_statement": issue} for row, issue in zip(task_rows(4), issues, strict=True)
    ]
    path = write_config(tmp_path, rows)
    code = {
        "a.py": "class C:\n    def f(self):\n        refund()\n",
        "b.py": "def g():\n    invoice()\n",
    }
    commit(tmp_path / "repos/o/r", code)
    return path


def without_jax(*arguments):
    script = (
        "import sys; sys.modules['jax'] = None; from codescout_jax.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_bm25_is_evaluated_without_jax_and_stands_beside_a_model(config):
    own = without_jax("eval", "--config", config, "model.path=bm25", "--json")
    assert [own["metrics"][f"f1/{level}"]["mean"] for level in ("file", "module", "function")] == [
        0.75
    ] * 3
    with stand_in(lambda _: answer(RIGHT)) as server:
        model = cli_json("eval", "--config", config, f"eval.endpoint={server.url}")
        printed = cli("eval", "--config", config, f"eval.endpoint={server.url}").stdout
    assert model["metrics"]["f1/function"]["mean"] == 1
    assert model["metrics"]["bm25/f1/function"] == own["metrics"]["f1/function"]
    assert "F1 of bm25" in printed and "0.750" in printed
    comparison = cli_json("eval", "--compare", own["folder"], model["folder"])
    assert comparison["metrics"]["f1/file"]["mean"] == 0.25


def test_bm25_locates_without_jax_in_what_git_does_not_ignore(tmp_path):
    go = "package shop\n\nfunc Other() {}\n\nfunc (c *Cart) Refund() {\n\tpay()\n}\n"
    write(
        tmp_path,
        {
            "code/cart.go": go,
            "code/refund.py": "def refund(): ...",
            "code/.gitignore": "*.py",
            "issue": LONG,
        },
    )
    options = ["--model=bm25", "--repo", tmp_path / "code", "--issue", tmp_path / "issue", "--json"]
    (place,) = without_jax("locate", *options, f"repos.cache_dir={tmp_path}/cache")["locations"]
    assert list(place.values())[:5] == ["cart.go", "Cart", "Refund", 5, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "steps=1"], "no weights to train"),
        (["eval", "eval.checkpoint=1"], "has no checkpoints"),
        (["eval", "env.kind=repair"], "needs env.kind=localization"),
    ],
)
def test_what_bm25_cannot_do_is_refused(config, arguments, message):
    result = cli(*arguments, "--config", config, "model.path=bm25")
    assert result.exit_code == 1 and message in result.stderr


def test_a_long_issue_is_shortened_counted_and_announced(tmp_path):
    first, second = task_rows(2)
    config = write_config(tmp_path, [first | {"problem_statement": LONG}, second])
    with stand_in(lambda _: answer(RIGHT)) as server:
        result = cli_json(
            "eval", "--config", config, f"eval.endpoint={server.url}", "rollout.context=1000"
        )
    short, shortened = sorted(map(issue_of, server.requests), key=len)
    assert short == "issue 1" and result["metrics"]["issue/shortened"]["mean"] == 0.5
    assert shortened.startswith("Refunds vanish\n")
    assert shortened.endswith("\nsettle_up")
    assert len(shortened) < 1500

    options = [
        "--model=tiny-random",
        "--repo",
        tmp_path / "repos/o/r",
        "--issue=-",
        "--json",
        "env.prompts=brief",
    ]
    located = cli("locate", *options, "rollout.context=512", "rollout.max_new_tokens=4", input=LONG)
    assert "The issue was shortened" in located.stderr and json.loads(located.stdout)["turns"] == 1


def test_an_evaluation_stored_without_the_search_settings_resumes(config, tmp_path):
    folder = tmp_path / "run/eval/bm25"
    cli_json("eval", "--config", config, "model.path=bm25", "eval.limit=2")
    stored = json.loads((folder / "settings.json").read_text())
    for key in ("env.search", "env.search_hits", "rollout.max_issue_tokens"):
        del stored["settings"][key]
    (folder / "settings.json").write_text(json.dumps(stored))
    refused = cli("eval", "--config", config, "model.path=bm25", "env.search=true")
    assert "env.search: False -> True" in refused.stderr
    assert cli_json("eval", "--config", config, "model.path=bm25")["tasks"] == 4


@pytest.mark.parametrize("preset", ["verified", "lite", "pro"])
def test_the_presets_play_a_released_model_as_it_was_trained(preset):
    def played(*overrides):
        config = load_config(
            f"eval_swe_bench_{preset}", ["eval.endpoint=http://127.0.0.1:1/v1", *overrides]
        )
        config, (subject,), _ = find_subjects(config)
        return playing_settings(config, subject)

    config, warnings = played()
    assert (config.env.prompts, config.env.search) == ("codescout", False)
    assert (config.rollout.max_turns, warnings) == (15, [])
    assert config.rollout.context > 57_000 and config.data.validation.endswith("-code-search:test")
    assert "other tools" in played("env.prompts=full")[1][0]
    assert "other tools" in played("env.search=true", "model.path=/models/CodeScout-1.7B")[1][0]
    assert played("model.path=Qwen/Qwen3-4B")[0].env.prompts == "full"


def test_a_model_gets_the_search_tool_that_it_was_trained_with_or_a_warning(config):
    scout = Subject(
        "m", trained_with={"env": {"kind": "localization", "prompts": "brief", "search": True}}
    )
    assert playing_settings(load_config(config), scout)[0].env.search
    assert "other tools" in playing_settings(load_config(config, ["env.search=false"]), scout)[1][0]
    older = Subject("m", trained_with={"env": {"kind": "localization", "prompts": "brief"}})
    assert "other tools" in playing_settings(load_config(config, ["env.search=true"]), older)[1][0]


def test_a_model_with_a_shorter_context_plays_at_its_own_limit_if_asked(config):
    options = [
        "model.path=tiny-random",
        "rollout.context=65536",
        "rollout.max_new_tokens=2",
        "engine.max_batch=1",
    ]
    assert "the model has 32768 positions" in cli("eval", "--config", config, *options).stderr
    result = cli_json("eval", "--config", config, *options, "eval.fit_context=true", "eval.limit=1")
    assert result["settings"]["rollout.context"] == 32768
    assert "the model's limit" in result["warnings"][0]


def test_search_is_off_in_the_codescout_recipes():
    assert {
        load_config(name).env.search for name in recipes() if name.startswith("codescout_")
    } == {False}
