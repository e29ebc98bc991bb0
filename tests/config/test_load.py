from pathlib import Path

import pytest

from codescout_jax.config.load import load_config, recipes
from codescout_jax.errors import CodeScoutError


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_by_name(name):
    assert load_config(name) == load_config(recipes()[name])


def test_overrides_are_typed_and_reach_into_lists_and_absent_sections():
    overrides = [
        "optimizer.lr=1e-5",
        "rewards.1.weight=0.5",
        "model.lora.rank=4",
        "sft=null",
        "trainer.profile_steps=[2,3]",
    ]
    config = load_config("smoke", [*overrides, "run_dir=runs/a=b"])
    assert (config.optimizer.lr, config.rewards[1].weight, config.model.lora.rank) == (1e-5, 0.5, 4)
    assert (config.sft, config.trainer.profile_steps, config.run_dir.name) == (None, (2, 3), "a=b")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.groupsize=4", "unknown key rollout.groupsize; did you mean rollout.group_size"),
        ("rolout.group_size=4", "did you mean rollout"),
        ("group_size=4", "did you mean rollout.group_size"),
        ("env.promts=full", "unknown key env.promts; did you mean env.prompts"),
        ("rollout.top_p=0.9", "unknown key rollout.top_p.*validation.sampling.top_p"),
        ("rollout.temperature=0", "rollout.temperature: .*greater than 0"),
        ("steps=many", "steps: .*integer.*'many'"),
        ("optimizer.lr=.nan", "optimizer.lr: .*finite"),
        ("steps", "key=value"),
        ("run_dir=gs://bucket/run", "run_dir: must be a folder"),
        ("rewards.7.weight=1", "has no '7'"),
        ("trainer.row_tokens=64", "row_tokens must hold the longest sequence"),
        ("loss.updates_per_batch=2", "multiple of loss.updates_per_batch"),
        ("model.path=${MODEL}", "model.path holds.*not expanded"),
    ],
)
def test_a_bad_override_names_the_key_and_the_cure(override, message):
    with pytest.raises(CodeScoutError, match=message):
        load_config("smoke", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "'seed' is given twice"),
        ("model:\n\tpath: x\n", "not valid YAML"),
        ("", "must be a mapping"),
        ("run_dir: a\n", "model: Field required"),
        ("env:\n", "env is empty. Give it a value"),
        ("provenance: {format: 2}\n", "Upgrade"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(CodeScoutError, match=message):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(recipes()["smoke"].read_text(), encoding, newline="\r\n")
    assert load_config(tmp_path / "c.yaml") == load_config("smoke")


def test_a_tilde_is_the_home_folder():
    assert load_config("smoke", ["run_dir=~/run"]).run_dir == Path.home() / "run"


def test_an_unknown_recipe_gets_the_nearest():
    with pytest.raises(CodeScoutError, match="did you mean 'quickstart'"):
        load_config("quickstrat")
