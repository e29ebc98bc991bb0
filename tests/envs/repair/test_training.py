import asyncio
import json
import re
import sys
from pathlib import Path

import pytest

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.chat.template import Chat
from codescout_jax.config.load import load_config
from codescout_jax.data.sources import load_tasks
from codescout_jax.data.warm_start import demonstration_rows
from codescout_jax.envs.build import build_env
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.rollout.agent import play
from codescout_jax.rollout.policies import ScriptPolicy
from codescout_jax.training.train import train
from tests.analysis.browser import report_of
from tests.envs.repair.helpers import CALC_FIX, make_env, shown, task_of

PAGE = (Path(__file__).parents[3] / "docs" / "extending.md").read_text()
CODE, SETTINGS = (
    re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL) for language in ("python", "yaml")
)


def rl_steps(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["stage"] == "rl"]


@pytest.fixture
def from_the_page(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("\n\n".join(CODE))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)

    def config(text, *overrides):
        (tmp_path / "mine.yaml").write_text(text)
        return load_config(tmp_path / "mine.yaml", [f"run_dir={tmp_path}/run", *overrides])

    return config


def play_script(config, script):
    env = build_env(config.env, config.rewards, config.repos, config.sandbox)
    task = load_tasks(config.data.train, config.repos, config.seed)[0]
    replies = iter(script(*task.gold.files))
    return asyncio.run(play(env, task, ScriptPolicy(lambda _: next(replies)), max_turns=9))


def test_the_pages_environment_is_short_and_can_be_won(from_the_page):
    assert len([line for line in CODE[0].splitlines() if line]) <= 40
    look = Reply(tool_calls=(ToolCall("shell", {"command": "ls"}),))
    episode = play_script(from_the_page(SETTINGS[0]), lambda path: [look, Reply(path)])
    assert (shown(episode), episode.reward) == (["json"], 1.0)


def test_the_pages_reward_is_added(from_the_page):
    search = Reply(tool_calls=(ToolCall("terminal", {"command": "true"}),) * 4)
    episode = play_script(
        from_the_page(SETTINGS[0] + SETTINGS[1], "env={}"), lambda _: [search, search, Reply()]
    )
    assert episode.reward_parts == {"multilevel_localization_f1_reward": 0, "thrift": -0.1}


@pytest.mark.integration
def test_the_pages_environment_and_loss_train(from_the_page):
    config = from_the_page(SETTINGS[0] + SETTINGS[2])
    train(config)
    steps = rl_steps(config.run_dir)
    assert len(steps) == 2 and all("exact" in step for step in steps)
    assert any(step["train/grad_norm"] > 0 for step in steps)


@pytest.mark.integration
def test_the_cpu_recipe_takes_updates_from_test_rewards(tmp_path, python):
    train(load_config("repair_smoke", [f"run_dir={tmp_path}/run", f"sandbox.python={python}"]))
    steps = rl_steps(tmp_path / "run")
    assert len(steps) == 3 and all(step["episodes/failed"] == 0 for step in steps)
    assert any(0 < step["resolved"] < 1 and step["train/grad_norm"] > 0 for step in steps)
    for step in steps:
        parts = [step[f"reward/{name}"] for name in ("maintenance", "progress", "resolved")]
        assert step["reward/mean"] == pytest.approx(sum(parts))
    check_report(tmp_path / "run")


def check_report(run_dir):
    """In a browser: a mended bug's patch, the tests that another attempt failed, and the charts."""
    with report_of(run_dir) as (run, page):

        def first_shown(order):
            page.get_by_label("Order").select_option(order)
            *_, step, row = page.get_attribute("#transcript", "data-id").split("-")
            return [own for group in run.groups(int(step)) for own in group.episodes][int(row)]

        page.get_by_label("Step", exact=True).select_option("all steps")
        best = first_shown("best first")
        assert best.stats["resolved"] and page.text_content("pre.diff") == best.info["patch"]
        (removed,) = page.locator(".diff .removed").all_text_contents()
        (added,) = page.locator(".diff .added").all_text_contents()
        assert removed + added in best.info["patch"]
        sampled = page.locator("pre.trained, pre.untrained").all_text_contents()
        assert sampled == [call.text for call in best.calls]
        assert page.locator(".answer").count() == 0

        worst = first_shown("worst first")
        assert worst.info["not_passed"][0] in page.text_content("#transcript")
        assert page.locator('[data-metric="resolved"] path.smooth').count() == 1
        titles = page.locator("#curves .grid h3").all_text_contents()
        assert len(set(titles)) == len(titles)  # `resolved` is a share, and a part of the reward.


@pytest.mark.parametrize(
    ("command", "reason"),
    [("true", "it changes nothing"), ("echo >> calc/__init__.py", "it mends no failing test")],
)
def test_a_demonstration_that_repairs_nothing_is_left_out(tmp_path, calc, python, command, reason):
    def rows_of(command):
        env = make_env(tmp_path, python)
        edit = Reply(tool_calls=(ToolCall("bash", {"command": command}),))
        env.demonstrate = lambda messages: Reply("Done.") if len(messages) > 2 else edit
        config = load_config("repair_smoke", ["rollout.context=9999"])
        settings = {"sft": config.sft, "rollout": config.rollout, "max_tokens": 9999, "seed": 0}
        return demonstration_rows(env, Chat.load(tiny.cached_folder()), [task_of(calc)], **settings)

    assert len(rows_of(CALC_FIX)) == 1
    with pytest.raises(CodeScoutError, match=reason):
        rows_of(command)
