"""The search tool, CodeScout's terminal, and demonstrations from labels, in real sandboxes."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from codescout_jax.chat.messages import ToolCall
from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import LocalizationSettings, RewardSettings
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.build import build_env
from codescout_jax.rollout import agent
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.tasks.task import Locations, Task
from tests.envs.test_localization import finish, play, terminal, tool_output, turn
from tests.sandboxes.helpers import commit, patch, write

FILES = {
    "shop/cart.py": (
        "class Basket:\n    def subtotal(self):\n        return self.prices - self.coupon\n"
    ),
    "shop/mail.py": "def notify(buyer):\n    return 'order receipt for the buyer'\n",
    "shop/hidden.py": "def zq_alone():\n    return 7\n",
    "shop/one.py": "def first(): ...\n",
    "go/depot.go": "package depot\n\nfunc (w *Yard) Unload() {\n\tpallet()\n}\n",
    "Depot.java": "class Yard {\n    void unload() {\n        crane();\n    }\n}\n",
    "depot.rb": "forklift\n",
}
CART = {"file": "shop/cart.py", "class_name": "Basket", "function_name": "subtotal"}


def task(issue, file="shop/cart.py", name="Basket.subtotal"):
    levels = [{f"{file}:{own}"} if name else set() for own in (name.partition(".")[0], name)]
    return Task("t", issue, "o/r", gold=Locations({file}, *levels))


def search(query):
    return ToolCall("search", {"query": query})


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    home = tmp_path_factory.mktemp("search")
    commit(home / "o/r", FILES)
    write(home / "o/r", {"uncommitted.py": "def coupon(): ...\n"})
    repos = RepoSettings(source=str(home), cache_dir=home / "cache")

    def build(*rewards, **settings):
        rewards = [RewardSettings(fn=name) for name in rewards]
        return build_env(LocalizationSettings(**settings), rewards, repos, SandboxSettings())

    return build


def offered(env):
    async def tools():
        async with env.session(task("x")) as session:
            return {tool["function"]["name"]: tool["function"] for tool in session.tools}

    return asyncio.run(tools())


def test_search_shows_functions_and_copying_its_first_hit_is_counted(make):
    replies = turn(search("coupons"), search("zebra"), ToolCall("search", {})), turn(finish(CART))
    messages, _, outcome = play(make(search=True), *replies, task=task("It is wrong"))
    assert tool_output(messages)[:2] == [
        f"{json.dumps(CART)} 2-3: def subtotal(self)",
        "[no match]",
    ]
    assert outcome.reward == 3
    assert [
        outcome.stats[name] for name in ("answer/first_hit", "tools/searches", "tools/invalid")
    ] == [1, 2, 1]
    _, _, outcome = play(
        make(search=True), turn(search("receipt")), turn(finish(CART)), task=task("It is wrong")
    )
    assert outcome.stats["answer/first_hit"] == 0


def test_search_sees_the_patched_files_that_the_shell_sees(make):
    broken = replace(
        task("x"),
        patch=patch("shop/one.py", "def first(): ...", "def second(): ..."),
        use_patch=True,
    )
    messages, _, _ = play(make(search=True), turn(search("first"), search("second")), task=broken)
    assert tool_output(messages) == [
        "[no match]",
        '{"file": "shop/one.py", "function_name": "second"} 1-1: def second()',
    ]


@pytest.mark.parametrize("prompts", ["full", "brief", "codescout"])
def test_search_is_offered_only_when_it_is_on(make, prompts):
    assert set(offered(make(prompts=prompts, search=True))) == {
        "terminal",
        "search",
        "localization_finish",
    }
    assert list(offered(make(prompts=prompts))) == ["terminal", "localization_finish"]
    messages, _, _ = play(make(prompts=prompts), turn(search("coupon")), task=task("x"))
    assert "no tool named 'search'" in tool_output(messages)[0]
    assert "`search`" not in messages[0]["content"]


def test_repeated_output_lowers_the_efficiency_reward(make):
    calls = turn(search("coupon"), search("coupon"), terminal("echo new"), terminal("true"))
    _, _, outcome = play(
        make("efficient_f1_reward", search=True), calls, turn(finish(CART)), task=task("x")
    )
    assert outcome.reward == 3 * (1 + 0 + 1 + 0) / 4


def test_the_codescout_terminal_takes_its_arguments_and_prints_its_status_lines(make):
    env = make(prompts="codescout")
    assert set(offered(env)["terminal"]["parameters"]["properties"]) == {
        *("command", "is_input", "timeout", "reset", "security_risk")
    }
    calls = [
        ToolCall(
            "terminal", {"command": "cd go; ls; x=1; false", "timeout": 5, "security_risk": "LOW"}
        ),
        ToolCall("terminal", {"command": 'echo "$PWD[$x]"', "reset": True}),
        ToolCall("terminal", {"command": "C-c", "is_input": True}),
        terminal("yes abcd | head -20000"),
        *[terminal("echo more")] * 3,
    ]
    messages, _, outcome = play(env, turn(*calls), turn(finish(CART)), task=task("x"))
    moved, reset, typed, long, *_, seventh = tool_output(messages)
    assert moved.splitlines() == [
        "depot.go",
        "[The command completed with exit code 1.]",
        "[Current working directory: /testbed/go]",
        "[Command finished with exit code 1]",
    ]
    assert reset.startswith("/testbed[]\n") and typed.startswith("Error: No command is running")
    assert 29_900 < len(long) < 30_200 and seventh.startswith("more\n")
    assert (outcome.reward, outcome.stats["tools/invalid"]) == (3, 1)


def demonstrate(env, own, turns=4, **settings):
    limit = IssueLimit(RolloutSettings(**settings), None)
    return asyncio.run(
        agent.play(env, own, env.teacher(own, turns), max_turns=turns, issue_limit=limit)
    )


def unseen_words(episode):
    """What the teacher wrote before it had read it, apart from shell and language syntax."""
    known = {"rg", "xargs", "li", "ni", "n", "i", "B1", "s", "w", "b", "0", "4"}
    known |= {"async", "def", "class", "func", "type", "struct", "interface"}
    known |= {"file", "class_name", "function_name"}
    unseen = set()
    for message in episode.messages[1:]:
        known |= set(re.findall(r"\w+", message["content"]))
        for call in message.get("tool_calls", ()):
            unseen |= (
                set(re.findall(r"\w+", json.dumps(list(call["function"]["arguments"].values()))))
                - known
            )
    return unseen


@pytest.mark.parametrize("with_search", [True, False])
@pytest.mark.parametrize(
    ("own", "reward"),
    [
        (task("The order receipt is off\nIt happens with a coupon."), 3),
        (task("A pallet goes missing", "go/depot.go", "Yard.Unload"), 3),
        (task("The crane stops", "Depot.java", "Yard.unload"), 3),
        (task("The forklift stops", "depot.rb", ""), 1),
    ],
)
def test_the_teacher_reaches_the_labels_with_seen_words_only(make, with_search, own, reward):
    episode = demonstrate(make(prompts="brief", search=with_search, search_hits=1), own)
    assert (episode.reward, episode.stats["tools/invalid"], unseen_words(episode)) == (
        reward,
        0,
        set(),
    )


@pytest.mark.parametrize("with_search", [True, False])
def test_the_teacher_names_nothing_that_it_could_not_have_found(make, with_search):
    env = make(prompts="brief", search=with_search, search_hits=1)
    hidden = task("Numbers look odd", "shop/hidden.py", "zq_alone")
    assert demonstrate(env, hidden).info["locations"] == []
    assert demonstrate(env, task("A coupon", "../../etc/passwd", "")).info["locations"] == []
    cut_off = task("Numbers look odd\n" + "Very odd indeed. " * 50 + "It is the coupon.")
    assert demonstrate(env, cut_off).reward == 3
    assert demonstrate(env, cut_off, max_issue_tokens=30).info["locations"] == []


def test_short_of_turns_the_teacher_names_only_the_file_that_it_saw(make):
    assert demonstrate(make(), task("A coupon is lost"), turns=2).info["locations"] == [
        {"file": "shop/cart.py"}
    ]
