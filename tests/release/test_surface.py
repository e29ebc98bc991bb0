"""Whatever the release offered is still there. Additions pass, unless users must supply them."""

import pkgutil
import re

import pytest

from tests.release import surface
from tests.release.helpers import CHECKOUT, HERE, read_json
from tests.release.surface import lost

RELEASE = read_json(HERE / "surface.json")

CHANGED_ON_PURPOSE = {
    "codescout train": {"--config.required"},  # `--from` may stand in for it.
    # The presets name other data sets, and have room for the released CodeScout models' episodes.
    "eval_swe_bench_lite": {"data.validation", "rollout.context"},
    "eval_swe_bench_pro": {"data.validation", "rollout.context"},
    "eval_swe_bench_verified": {"data.validation", "rollout.context"},
    # `auto` is bubblewrap wherever the release worked.
    "codescout sandbox": {"--isolation.default"},
    # It takes several repositories, and knows more ways to word a fix.
    "codescout tasks from-git": {"argument 1.values", "--pattern.default"},
}


def newly_required(release, today):
    return [name for name in today.keys() - release.keys() if today[name]["required"]]


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_keeps_its_options_and_arguments(command):
    release = RELEASE["commands"][command]
    today = surface.describe_commands()[command]
    changes = lost(release, today)
    assert changes.keys() == CHANGED_ON_PURPOSE.get(command, set()), changes
    assert newly_required(release, today) == []


@pytest.mark.parametrize("name", RELEASE["defaults"])
def test_config_keys_keep_their_defaults_and_can_be_set(tmp_path, name):
    release = RELEASE["defaults"][name]
    assert lost(release["resolved"], surface.resolve(tmp_path, release["given"])) == {}
    assert lost(release["resolved"], surface.resolve(tmp_path, release["resolved"])) == {}


def test_config_keys_keep_their_choices(tmp_path):
    for settings in RELEASE["choices"].values():
        assert lost(settings, surface.resolve(tmp_path, settings)) == {}


@pytest.mark.parametrize("name", RELEASE["recipes"])
def test_a_recipe_resolves_as_it_did(tmp_path, name):
    changes = lost(RELEASE["recipes"][name], surface.resolve_recipe(tmp_path, name))
    # `auto` is bubblewrap wherever the release's recipes worked.
    assert changes.pop("sandbox.isolation", {"today": "auto"})["today"] == "auto"
    assert changes.keys() == CHANGED_ON_PURPOSE.get(name, set()), changes


@pytest.mark.parametrize("name", RELEASE["names"])
def test_a_python_name_keeps_its_signature_and_fields(name):
    release = RELEASE["names"][name]
    today = surface.describe_name(name)
    assert lost(release, today) == {}
    assert newly_required(release.get("parameters", {}), today.get("parameters", {})) == []


def test_the_page_of_public_names_is_true_and_holds_the_releases():
    page = (CHECKOUT / "docs/extending.md").read_text()
    listed = set()
    for module, names in re.findall(r"^\| `(codescout_jax[\w.]*)` \|([^|]*)\|", page, re.MULTILINE):
        listed |= {f"{module}:{name}" for name in re.findall(r"`(\w+)", names)}
    for name in listed:
        pkgutil.resolve_name(name)
    top_level = {name for name in RELEASE["names"] if "." not in name.partition(":")[2]}
    assert top_level <= listed


def test_an_addition_is_no_loss_and_a_removal_or_a_change_is():
    release = {"a": {"b": 1, "c": [{"d": None}]}}
    assert lost(release, {"a": {"b": 1, "c": [{"d": None, "new": 1}], "new": 2}}) == {}
    assert lost(release, {"a": {"b": 2, "c": [{}]}}).keys() == {"a.b", "a.c.0.d"}
