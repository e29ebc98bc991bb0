import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.config.data import InjectSettings, RepoSettings
from codescout_jax.config.env import EnvSettings, RewardSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.data.sources import load_tasks
from codescout_jax.envs.build import build_env
from codescout_jax.envs.localization.answers import Location, score_levels, to_levels
from codescout_jax.episodes.records import Ending
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.task import Locations, Task
from tests.sandboxes.helpers import commit, write

TASK = Task("t", "`f` fails on {{ x }}.", "o/r", gold=Locations({"a.py"}, {"a.py:C"}, {"a.py:C.f"}))
RIGHT = {"file": "a.py", "class_name": "C", "function_name": "f"}
F1 = "multilevel_localization_f1_reward"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    home = tmp_path_factory.mktemp("localization")
    commit(home / "o/r", {"a.py": "class C:\n    def f(self): ...\n", "sub/it's.py": ""})
    return RepoSettings(source=str(home), cache_dir=home / "cache")


@pytest.fixture
def make(repos):
    def build(*rewards, sandbox=None, **env):
        settings = TypeAdapter(EnvSettings).validate_python(env)
        return build_env(
            settings,
            [RewardSettings(**entry) for entry in rewards],
            repos,
            sandbox or SandboxSettings(),
        )

    return build


def terminal(command):
    return ToolCall("terminal", {"command": command})


def finish(*locations):
    return ToolCall("localization_finish", {"locations": list(locations)})


def turn(*calls, **text):
    return Reply(tool_calls=calls, **text)


def play(env, *replies, task=TASK, otherwise=Ending.TURN_LIMIT):
    """The conversation, ending and outcome. A reply may be a function of the conversation."""

    async def main():
        async with env.session(task) as session:
            messages, ending = list(session.messages), otherwise
            for reply in replies:
                shown = await session.step(reply(messages) if callable(reply) else reply)
                if isinstance(shown, Ending):
                    ending = shown
                    break
                messages += shown
            return messages, ending, await session.grade(ending, len(replies))

    return asyncio.run(main())


def tool_output(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_a_whole_episode(make):
    searches = (
        turn(terminal("rg -l 'def f'"), terminal("cd sub; X=1")),
        turn(terminal("echo $PWD $X")),
    )
    messages, ending, outcome = play(
        make(prompt_turns=7), *searches, turn(finish(RIGHT), content="Found it.")
    )
    assert "7 turns" in messages[0]["content"] and TASK.problem_statement in messages[1]["content"]
    assert tool_output(messages)[::2] == ["a.py", "/testbed/sub 1"]
    assert (ending, outcome.reward, outcome.parts, outcome.untrained) == (
        Ending.FINISHED,
        3,
        {F1: 3},
        None,
    )
    assert json.loads(json.dumps(outcome.info)) == {"locations": [RIGHT]}
    scores = {
        f"{measure}/{level}": 1
        for measure in ("precision", "recall", "f1")
        for level in ("file", "module", "function")
    }
    assert {name: value for name, value in outcome.stats.items() if value} == scores | {
        "tools/calls": 4,
        "tools/novelty": 2 / 3,
        "answer/given": 1,
    }


@pytest.mark.parametrize(
    ("reply", "reward", "void", "wrong_paths"),
    [
        (turn(finish({"file": "a.py", "class_name": "C", "function_name": None})), 2, 0, 0),
        (turn(finish(RIGHT, RIGHT)), 3, 0, 0),
        (turn(finish(RIGHT, {"file": "sub/it's.py"})), 2 + 2 / 3, 0, 0),
        (turn(finish(RIGHT, {"file": "sub"})), 2 + 2 / 3, 0, 1),
        (turn(finish(RIGHT | {"file": "./a.py"})), 0, 0, 1),
        (turn(finish(RIGHT | {"file": "a\0.py"})), 0, 0, 1),
        (turn(finish()), 0, 0, 0),
        (turn(finish(RIGHT, {"file": ""})), 0, 1, 1),
        (turn(finish(RIGHT), trailing="Done."), 0, 1, 0),
        (turn(terminal("ls"), finish(RIGHT)), 0, 1, 0),
        (turn(finish(RIGHT), finish(RIGHT)), 0, 1, 0),
    ],
)
def test_the_final_turn(make, reply, reward, void, wrong_paths):
    _, ending, outcome = play(make(), reply)
    assert (ending, outcome.reward) == (Ending.FINISHED, pytest.approx(reward))
    assert (outcome.stats["answer/void"], outcome.stats["answer/wrong_paths"]) == (
        void,
        wrong_paths,
    )
    assert not (void and outcome.info["locations"])


def test_only_the_turn_limit_takes_an_episode_out_of_the_loss(make):
    env = make()
    names = play(env, turn(finish(RIGHT)))[2].stats.keys()
    for ending, replies in {Ending.NO_TOOL_CALL: [Reply("a.py")], Ending.CONTEXT_LIMIT: []}.items():
        _, ended, outcome = play(env, *replies, otherwise=Ending.CONTEXT_LIMIT)
        assert (ended, outcome.reward, outcome.untrained, outcome.stats.keys()) == (
            ending,
            0,
            None,
            names,
        )
    outcome = play(make({"fn": F1}, {"fn": "multiturn_reward"}), turn(terminal("ls")))[2]
    assert (outcome.reward, outcome.untrained) == (1, "turn_limit")


def test_bad_calls_get_an_error_and_a_count_and_the_episode_goes_on(make):
    bad = {
        "cut off": ToolCall("", {}, error="The JSON is cut off."),
        "tools are terminal, localization_finish": ToolCall("bash", {"command": "ls"}),
        "'command' is missing": ToolCall("terminal", {"cmd": "ls"}),
        "valid string": ToolCall("terminal", {"command": ["ls"]}),
        "should be an object": finish("a.py"),
        "at most 5": terminal("echo sixth"),
    }
    messages, _, outcome = play(make(), turn(*bad.values()), turn(finish(RIGHT)))
    for expected, shown in zip(bad, tool_output(messages), strict=True):
        assert shown.startswith("Error: ") and expected in shown
    assert (outcome.reward, outcome.stats["tools/invalid"], outcome.stats["tools/calls"]) == (
        3,
        6,
        7,
    )


def test_missing_programs_and_timeouts_are_counted(make):
    missing = ["absent", "absent | head", "f() { absent; }; f; true"]
    for command in [*missing, "false", "echo 'a.py:3: command not found'"]:
        stats = play(make(), turn(terminal(command)))[2].stats
        assert (stats["tools/not_found"], stats["tools/timeout"]) == (command in missing, 0), (
            command
        )
    impatient = make(sandbox=SandboxSettings(timeout_seconds=0.2))
    stats = play(impatient, turn(terminal("sleep 60")))[2].stats
    assert (stats["tools/not_found"], stats["tools/timeout"]) == (0, 1)


def test_a_task_without_labels_can_be_played_but_not_trained_on(make):
    env, unlabelled = make(), replace(TASK, gold=None)
    assert play(env, turn(finish(RIGHT)), task=unlabelled)[2].info["locations"] == [RIGHT]
    env.check([TASK])
    for tasks in ([TASK, unlabelled], [replace(TASK, gold=Locations())]):
        with pytest.raises(CodeScoutError, match="codescout tasks label"):
            env.check(tasks)


def test_the_levels_of_a_location():
    entries = [
        RIGHT,
        {"file": "b", "function_name": "g"},
        {"file": "c", "class_name": "D", "function_name": ""},
        {"file": "d"},
    ]
    expected = Locations({"a.py", "b", "c", "d"}, {"a.py:C", "b:g", "c:D"}, {"a.py:C.f", "b:g"})
    assert to_levels([Location(**entry) for entry in entries]) == expected


@given(st.frozensets(st.sampled_from("abcde")), st.frozensets(st.sampled_from("abcde")))
def test_f1_is_the_harmonic_mean(found, gold):
    precision = sum(name in gold for name in found) / max(len(found), 1)
    recall = sum(name in found for name in gold) / max(len(gold), 1)
    f1 = 2 / (1 / precision + 1 / recall) if precision else 0
    scores = score_levels(Locations(modules=found), Locations(modules=gold))
    assert scores["module"] == pytest.approx((precision, recall, f1))


def test_rewards_are_weighted_and_summed(make):
    env = make(
        {
            "fn": F1,
            "weight": 2,
            "args": {
                "file_level_weight": "1e-1",
                "module_level_weight": 10,
                "entity_level_weight": 100,
            },
        },
        {"fn": "multiturn_reward", "args": {"minimal_turns": 2, "maximal_turns": 2}},
        {"fn": "multiturn_reward", "args": {"maximal_turns": 1}},
        {"fn": "tests.envs.plugins:calls", "args": {"scale": -0.5}},
    )
    outcome = play(env, turn(terminal("ls")), turn(finish(RIGHT | {"function_name": "g"})))[2]
    assert outcome.parts == pytest.approx(
        {F1: 20.2, "multiturn_reward": 1, "multiturn_reward_3": 0, "calls": -1}
    )
    assert outcome.reward == pytest.approx(20.2)
    with pytest.raises(CodeScoutError, match="finite number"):
        play(make({"fn": "tests.envs.plugins:broken"}))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"fn": "multi_turn_reward"}, "did you mean 'multiturn_reward'"),
        ({"fn": "multiturn_reward", "args": {"minimum_turns": 1}}, "did you mean 'minimal_turns'"),
        ({"fn": "multiturn_reward", "args": {"minimal_turns": 6}}, "above maximal_turns"),
        ({"fn": F1, "args": {"file_level_weight": "heavy"}}, "valid number"),
        ({"fn": "tests.envs.plugins:calls"}, "missing.*scale"),
        ({"fn": "math:pi"}, "not a function"),
    ],
)
def test_bad_rewards_fail_when_the_environment_is_built(make, reward, message):
    with pytest.raises(CodeScoutError, match=message):
        make(reward)


def test_a_users_own_environment(make):
    custom = {"kind": "tests.envs.plugins:Custom", "args": {"size": 3}}
    assert vars(make(**custom)) == {"size": 3, "sandbox": SandboxSettings()}
    with pytest.raises(CodeScoutError, match="would be ignored"):
        make({"fn": F1}, **custom)
    with pytest.raises(CodeScoutError, match="lacks check, session"):
        make(kind="argparse:Namespace")
    with pytest.raises(ValidationError, match="must be localization"):
        make(kind="localisation")


def test_one_prompt_can_be_replaced(make, tmp_path):
    folder = write(tmp_path, {"user.jinja": "\ufeffIn {{ workdir }}:\r\n{{ issue }}\r\n"})
    system, user = play(make(prompts=str(folder)))[0]
    assert (system, user["content"]) == (
        play(make())[0][0],
        f"In /testbed:\n{TASK.problem_statement}",
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds none of"),
        ({"sytem.jinja": ""}, "did you mean 'system.jinja'"),
        ({"user.jinja": "{{ isue }}"}, "'isue' is undefined.*issue"),
        ({"user.jinja": "{issue}"}, "never show the issue"),
        ({"user.jinja": "\n{% if %}"}, "user.jinja, line 2"),
        ({"tools.json": '[{"name": "bash"}]'}, "must describe the tools"),
        ({"tools.json": "["}, "must be a JSON list"),
    ],
)
def test_bad_prompts_fail_when_the_environment_is_built(make, tmp_path, files, message):
    with pytest.raises(CodeScoutError, match=message):
        make(prompts=str(write(tmp_path, files)))


@pytest.mark.parametrize("prompts", ["full", "brief"])
def test_the_scripted_searcher_solves_injected_tasks(make, repos, prompts):
    env = make(prompts=prompts)
    tasks = load_tasks(InjectSettings(inject=("email", "asyncio"), count=10), repos, seed=0)
    assert {task.gold.modules == task.gold.functions for task in tasks} == {True, False}, (
        "functions and methods"
    )
    assert [play(env, env.demonstrate, env.demonstrate, task=task)[2].reward for task in tasks] == [
        3
    ] * 10


def test_the_scripted_search_shows_the_definition_and_no_class_that_only_looks_like_one(
    make, repos
):
    files = {
        "a.py": "class C:\n    def f(self): ...\n",
        "b.py": "class D: ...\nclass default: ...\n",
    }
    commit(Path(repos.source) / "o/lookalike", files)
    env = make()
    (shown,) = tool_output(play(env, env.demonstrate, task=replace(TASK, repo="o/lookalike"))[0])
    assert shown.split() == ["a.py:class", "C", "a.py:", "def", "f"]


@pytest.mark.parametrize("issue", ["Nothing is named.", "`absent` fails."])
def test_the_scripted_searcher_never_sees_the_labels(make, issue):
    env = make()
    _, ending, outcome = play(
        env, env.demonstrate, env.demonstrate, task=replace(TASK, problem_statement=issue)
    )
    assert (ending, outcome.info["locations"]) == (Ending.FINISHED, [])
