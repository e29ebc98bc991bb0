from pathlib import Path

import pytest

from codescout_jax.config.base import MAY_CHANGE, flatten
from codescout_jax.config.load import load_config, recipes
from codescout_jax.config.root import Config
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


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)
    return folder / f"{name}.yaml"


def test_a_config_extends_recipes_and_files_beside_it_and_later_ones_win(tmp_path):
    own = write(
        tmp_path,
        wide="rollout: {group_size: 32, max_turns: 9}\nrewards: [{fn: multiturn_reward}]",
        own="extends: [smoke, wide.yaml]\nrollout: {max_turns: 2}\nsft: null",
    )
    config = load_config(own, ["rollout.groups_per_step=5"])
    rollout = config.rollout
    assert (rollout.context, rollout.group_size, rollout.max_turns) == (1280, 32, 2)
    assert (rollout.groups_per_step, len(config.rewards), config.sft) == (5, 1, None)


def test_another_kind_of_source_or_environment_inherits_none_of_the_old_keys():
    data = {"train": {"from_git": ["a/b"]}, "validation": {"count": 2}}
    config = load_config({"extends": "smoke", "data": data, "env": {"kind": "external"}})
    assert (config.data.train.count, config.env.kind) == (64, "external")
    assert (config.data.validation.inject, config.data.validation.count) == (("logging",), 2)
    assert load_config({"extends": "smoke", "env": {"kind": "localization"}}).env.prompts == "brief"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "extends: b.yaml", "b": "extends: a.yaml"}, "in a circle.*b.yaml -> .*a.yaml"),
        ({"a": "extends: smok"}, "did you mean 'smoke'"),
        ({"a": "extends: {name: smoke}"}, "`extends` takes"),
    ],
)
def test_a_bad_parent(tmp_path, files, message):
    with pytest.raises(CodeScoutError, match=message):
        load_config(write(tmp_path, **files))


def test_setting_one_key_changes_no_other():
    """For each number and flag of the config, set to the value that it has already."""
    base = {"run_dir": "r", "model": {"path": "m"}, "sft": {}}
    config = load_config(base)
    values = flatten(config.model_dump(mode="json"))
    keys = [key for key, value in values.items() if isinstance(value, int | float)]
    assert {"validation.sampling.top_p", "sft.optimizer.warmup"} <= set(keys)
    assert [key for key in keys if load_config(base, [f"{key}={values[key]}"]) != config] == []


@pytest.mark.parametrize("text", ["2026-12-26", "007", "1e5", "no", "1.10", "12:30", "0x1F"])
def test_text_stays_as_it_was_typed(tmp_path, text):
    keys = ["run_dir", "model.revision", "data.train", "env.prompts"]
    overrides = [*(f"{key}={text}" for key in keys), f"proxy.aliases=[{text}]"]
    lines = f"run_dir: {text}\nmodel: {{path: m, revision: {text}}}\ndata: {{train: {text}}}\n"
    lines += f"env: {{prompts: {text}}}\nproxy: {{aliases: [{text}]}}"
    for config in (load_config("smoke", overrides), load_config(write(tmp_path, own=lines))):
        values = flatten(config.model_dump(mode="json"))
        assert {*(values[key] for key in keys), *config.proxy.aliases} == {text}


@pytest.mark.parametrize(
    ("typed", "meant"), [("a: b", "a: b"), ("[x]", "[x]"), ("'a b'", "a b"), ("null", None)]
)
def test_an_override_of_text_needs_no_quotes(typed, meant):
    assert load_config("smoke", [f"model.revision={typed}"]).model.revision == meant


def test_a_trait_holds_for_the_keys_inside_its_section():
    assert Config.has_trait("validation.sampling.top_k", MAY_CHANGE)
    assert Config.has_trait("rollout.attempts", MAY_CHANGE)
    assert not Config.has_trait("rollout.group_size", MAY_CHANGE)
    assert not Config.has_trait("data.validation", MAY_CHANGE)


def test_a_reward_may_be_given_by_its_name_alone():
    short = load_config("smoke", ["rewards=[efficient_f1_reward, {fn: multiturn_reward}]"])
    full = load_config("smoke", ["rewards=[{fn: efficient_f1_reward}, {fn: multiturn_reward}]"])
    assert short == full
