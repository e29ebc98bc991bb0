"""Stored episodes: as RFT data, and under `inspect`."""

import json

import pytest

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.chat.template import Chat
from codescout_jax.data.encoding import demonstration
from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.episodes.store import write_groups
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import RunFolder
from tests.chat.helpers import TOOLS, qwen_tokenizer, tiny_chat
from tests.data.helpers import chats, cli, encoded, recipe, rows_of, write_jsonl

PART = "multilevel_localization_f1_reward"


def played(chat, name, f1, turn_bonus=0.0, error=None):
    search = ToolCall("", {}, error) if error else ToolCall("terminal", {"command": f"rg {name}"})
    messages = [
        {"role": "user", "content": f"Find {name}."},
        Reply(tool_calls=(search,)).message(),
        {"role": "tool", "content": "\x1b[31ma.py"},
        Reply(f"{name} is in a.py.").message(),
    ]
    episode = demonstration(chat, name, messages, TOOLS)
    episode.reward = f1 + turn_bonus
    episode.reward_parts = {PART: f1, "multiturn_reward": turn_bonus}
    return episode


def store(run_dir, chat):
    first = [
        played(chat, "right", 3.0),
        played(chat, "bonus", 2.0, 1.0),
        Episode("lost", ending=Ending.FAILED),
    ]
    first[1].untrained = "no_advantage"
    second = [played(chat, "garbled", 3.0, error="not JSON"), played(chat, "both", 3.0, 1.0)]
    for stage, step, episodes in (
        ("rl", 1, first),
        ("rl", 2, second),
        ("eval", 2, [played(chat, "held", 3.0)]),
    ):
        write_groups(RunFolder(run_dir).episode_file(stage, step), [Group("g", episodes)])
    return run_dir


def test_a_student_with_another_tokenizer_learns_from_the_right_episodes(
    tmp_path, shared_data, caplog
):
    teacher = store(tmp_path / "teacher", tiny_chat())
    tokenizer = qwen_tokenizer(shared_data, "Qwen3-1.7B")
    config = recipe(tmp_path, teacher, "sft.max_tokens=1024", name="codescout_1_7b_rft")
    with caplog.at_level("INFO", "codescout_jax"):
        rows, _, _ = rows_of(config, Chat(tokenizer, {"enable_thinking": False}))
    assert [[tokenizer.decode(call.sampled) for call in row.calls] for row in rows] == [
        [
            f'<tool_call>\n{{"name": "terminal", "arguments": {{"command": "rg {name}"}}}}\n'
            "</tool_call><|im_end|>\n",
            f"{name} is in a.py.<|im_end|>\n",
        ]
        for name in ("right", "both")
    ]
    opening = [{"role": "user", "content": "Find right."}]
    assert tokenizer.decode(rows[0].calls[0].prompt) == tokenizer.apply_chat_template(
        opening, tools=TOOLS, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    for reason in (
        "reward under sft.min_reward",
        "lost to the infrastructure",
        "a tool call could not be read",
    ):
        assert f"Left out 1: {reason}" in caplog.text


def test_validation_and_proxy_episodes_are_not_trained_on(tmp_path):
    episode = played(tiny_chat(), "outside", 3.0)
    episode.stats["proxy/forks"] = 0
    for stage, message in (("eval", "only validation episodes"), ("rl", "recorded by the proxy")):
        write_groups(
            RunFolder(tmp_path / "teacher").episode_file(stage, 1), [Group("g", [episode])]
        )
        with pytest.raises(CodeScoutError, match=message):
            encoded(tmp_path, tmp_path / "teacher")


def test_a_stray_file_among_the_episodes_is_named_and_skipped(tmp_path, caplog):
    teacher = store(tmp_path / "teacher", tiny_chat())
    (RunFolder(teacher).episodes / "a.parquet").write_bytes(b"PAR1 cut short")
    kept, _, _ = encoded(tmp_path, teacher, "sft.max_tokens=1024")
    assert [row.task_id.split()[-1] for row in kept] == ["(right)", "(bonus)", "(both)"]
    assert "a.parquet: it is no readable episode file" in caplog.text


def test_the_reward_filter(tmp_path):
    teacher = store(tmp_path / "teacher", tiny_chat())
    kept, _, _ = encoded(tmp_path, teacher / "episodes", "sft.min_reward=3", "sft.max_tokens=1024")
    assert len(kept) == 3
    with pytest.raises(CodeScoutError, match="no conversation to use.*Left out 3: reward under"):
        encoded(tmp_path, teacher, "sft.min_reward=5")
    with pytest.raises(CodeScoutError, match=f"under `f1`. There are: {PART}"):
        encoded(tmp_path, teacher, "sft.min_reward=1", "sft.reward_part=f1")
    rows = [
        row | {"reward": reward} for row, reward in zip(chats(4), (0, 1, 0.5, None), strict=True)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows[:3])
    kept, _, _ = encoded(tmp_path, path, "sft.min_reward=0.5")
    assert len(kept) == 2
    with pytest.raises(CodeScoutError, match="line 4: sft.min_reward needs a number"):
        encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", rows), "sft.min_reward=0.5")


def test_inspect_shows_what_was_trained_and_why_not(tmp_path):
    path = RunFolder(store(tmp_path, tiny_chat())).episode_file("rl", 1)
    right, bonus, lost = json.loads(cli("inspect", path, "--model", "tiny-random", "--json"))
    assert right["turns"][1]["trained_text"] == "right is in a.py.<|im_end|>\n"
    assert right["trained_tokens"] == played(tiny_chat(), "right", 3).sampled_tokens
    assert (bonus["trained_tokens"], bonus["untrained"], lost["turns"]) == (0, "no_advantage", [])
    text = cli("inspect", path, "--model", "tiny-random")
    assert "⟦right is in a.py.<|im_end|>\n⟧" in text
    assert "\nbonus is in a.py." in text
    assert "\\x1b[31ma.py" in text
    assert "has 3 rows, so there is no row 3" in cli(
        "inspect", path, "--model", "tiny-random", "--row", 3, succeeds=False
    )


def test_inspect_shows_the_masks_of_training_and_filters_no_row(tmp_path):
    rows = [row | {"reward": reward} for row, reward in zip(chats(3), (1, 0, 1), strict=True)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    config = tmp_path / "config.yaml"
    config.write_text(
        "{run_dir: unused, model: {path: tiny-random}, sft: {min_reward: 0.5, max_tokens: 64}}"
    )
    shown = json.loads(cli("inspect", path, "--config", config, "--json"))
    trained, _, _ = encoded(tmp_path, path)
    expected = [row.cut(64).sampled_tokens for row in trained]
    assert [row["trained_tokens"] for row in shown] == expected


def test_inspect_refuses_ids_of_another_tokenizer(tmp_path, shared_data):
    run_dir = store(tmp_path, Chat(qwen_tokenizer(shared_data, "Qwen3-14B")))
    path = RunFolder(run_dir).episode_file("rl", 1)
    assert "another tokenizer" in cli("inspect", path, "--model", "tiny-random", succeeds=False)
    again = json.loads(cli("inspect", path, "--model", "tiny-random", "--as-sft", "--json"))
    assert again[1]["turns"][1]["trained_text"] == "bonus is in a.py.<|im_end|>\n"
