"""A field that could change the trained text is used, or the run says that it was ignored."""

import json
import logging
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from codescout_jax.chat.conversations import Reader
from codescout_jax.data.indices import read_indices
from codescout_jax.errors import CodeScoutError
from tests.chat.helpers import TOOLS
from tests.data.helpers import as_lists, chats, cli, encoded, recipe, write_jsonl

USER = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "."}
FUNCTION = TOOLS[0]["function"]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
NAN = float("nan")


def read(*messages, **columns):
    reader = Reader()
    return *reader.row({"messages": list(messages)} | columns), reader.ignored


@pytest.mark.parametrize("history", ["verbatim", "template"])
@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"train": "False"}, {"step_loss_mask": 0}, {"weight": 0.0}],
)
def test_a_flagged_turn_is_context_only(tmp_path, flag, history):
    messages = [USER, ANSWER, USER, ANSWER | {"content": "two"}, USER, ANSWER, USER, ANSWER]
    flagged = [own | flag if n in (0, 3, 7) else own for n, own in enumerate(messages)]
    flagged[1] = ANSWER | dict.fromkeys(flag, 1)
    flagged[5] = ANSWER | dict.fromkeys(flag, NAN)
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}, {"messages": flagged}])
    (plain, own), _, _ = encoded(tmp_path, path, f"sft.history={history}")
    assert as_lists(own) == as_lists(plain)[0::2]


def test_a_row_with_no_trained_turn_is_counted(tmp_path, caplog):
    rows = [*chats(1), {"messages": [USER, ANSWER | {"loss": False}]}]
    with caplog.at_level(logging.INFO):
        kept, _, _ = encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", rows))
    assert len(kept) == 1
    assert "Left out 1: every assistant turn is flagged" in caplog.text


def test_flags_that_disagree_are_refused():
    with pytest.raises(CodeScoutError, match="Message 2 has flags that disagree"):
        read(USER, ANSWER | {"loss": True, "weight": 0})


@pytest.mark.parametrize(
    "turn",
    [
        {"content": ".", "thinking": "hm", "tool_calls": [{"name": "f", "args": {"n": 1}}]},
        {"content": ".", "reasoning": "hm", "function_call": {"name": "f", "input": '{"n":1}'}},
        {
            "content": ".",
            "reasoning_content": "",
            "reasoning": "hm",
            "thinking": "hm",
            "tool_calls": [{"function": {"name": "f", "arguments": ""}, "args": {"n": 1}}],
        },
        {
            "content": [
                {"type": "thinking", "thinking": "hm"},
                {"type": "text", "text": "."},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}},
            ]
        },
    ],
)
def test_spellings_of_a_turn(turn):
    messages, _, ignored = read(USER, {"role": "assistant"} | turn)
    assert messages[1] == ANSWER | {"reasoning_content": "hm", "tool_calls": [CALL]}
    assert not ignored


ANTHROPIC = {"name": "terminal", "description": "Run a command."}
ANTHROPIC["input_schema"] = FUNCTION["parameters"]


@pytest.mark.parametrize(
    "columns",
    [
        {"system_prompt": "Hi.", "functions": [FUNCTION], "instance_id": "a"},
        {"system": NAN, "system_prompt": "Hi.", "tools": "[]", "functions": json.dumps(FUNCTION)},
        {"system": "Hi.", "tools": [ANTHROPIC]},
    ],
)
def test_spellings_of_the_columns(columns):
    system = {"role": "system", "content": "Hi."}
    assert read(USER, ANSWER, **columns) == ([system, USER, ANSWER], TOOLS, set())


def calling(ids):
    return ANSWER | {"tool_calls": [CALL | {"id": own} for own in ids]}


def result(own):
    return {"role": "tool", "tool_call_id": own, "content": str(own)}


def test_results_follow_their_calls_in_any_order_of_arrival():
    draw = random.Random(0)
    for _ in range(100):
        # Ids start again in each turn, as some servers number them.
        rounds = [draw.sample(range(12), draw.randint(1, 5)) for _ in range(3)]
        messages = [USER]
        for ids in rounds:
            arrived = draw.sample(ids, len(ids))
            parts = [{"type": "tool_result", "tool_use_id": n, "content": str(n)} for n in arrived]
            forms = [list(map(result, arrived)), [USER | {"content": parts}]]
            messages += [calling(ids), *draw.choice(forms)]
        messages, _, ignored = read(*messages)
        shown = [own["content"] for own in messages[1:] if own["role"] != "assistant"]
        assert (shown, ignored) == ([str(n) for ids in rounds for n in ids], set())


@pytest.mark.parametrize(
    ("messages", "columns", "said"),
    [
        ([ANSWER | {"reasoning_details": [1]}], {}, "'reasoning_details' in assistant messages"),
        ([ANSWER | {"loss": 0.3}], {}, "'loss' in assistant messages"),
        ([ANSWER | {"thinking": True}], {}, "'thinking' in assistant messages"),
        ([ANSWER | {"reasoning": "a", "thinking": "b"}], {}, "'thinking' in assistant messages"),
        ([ANSWER | {"value": "other"}], {}, "'value' in assistant messages"),
        ([USER | {"train": True}], {}, "'train' in user messages"),
        ([ANSWER | {"tool_calls": [{"name": "f", "params": {"n": 1}}]}], {}, "'params' in tool"),
        ([ANSWER | {"content": [{"text": ".", "loss": False}]}], {}, "'loss' in parts"),
        ([ANSWER | {"content": "<think>a</think>", "reasoning": "b"}], {}, "beside another"),
        ([calling("ab"), result("c")], {}, "answers no call"),
        ([calling("ab"), result("b")], {}, "in the place of another call's"),
        ([calling("a"), result("a") | {"name": "g"}], {}, "a result's 'name'"),
        ([ANSWER], {"chat_template_kwargs": {"a": 1}}, "the column 'chat_template_kwargs'"),
        ([ANSWER], {"tools": TOOLS, "functions": [{"name": "g"}]}, "the column 'functions'"),
        ([ANSWER], {"functions": ["main"]}, "the column 'functions'"),
        ([ANSWER], {"system": "a", "system_prompt": "b"}, "the column 'system_prompt'"),
    ],
)
def test_what_is_not_used_is_named(messages, columns, said):
    [ignored] = read(USER, *messages, **columns)[2]
    assert said in ignored


def test_the_run_counts_what_it_ignored_at_every_start(tmp_path, caplog):
    rows = [*chats(1), *[{"messages": [USER, ANSWER | {"mask": 1}]}] * 2]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    for _ in range(2):
        encoded(tmp_path, path)
    said = f"Ignored in 2 rows: 'mask' in assistant messages (first: {path}, line 2)."
    assert caplog.messages.count(said) == 2


@pytest.mark.parametrize(
    "content",
    [
        "group,index\n1,5\n2,7\n2,0\n1,4\n",
        "Row;Group ID\n5;1.0\n7;2.0\n0; 2\n4;1\n",
        '{"1": [5, 4], "2": [7, 0]}',
        '{"index": [5, 7, 0], "group": [1, 2, 2]}',
        '[{"index": 5, "group": 1}, {"index": 7, "group": 2}, {"index": 0, "group": "2"}]',
    ],
)
def test_a_group_is_chosen(tmp_path, content):
    (tmp_path / "indices").write_text(content)
    assert read_indices(tmp_path / "indices", 2) == [7, 0]
    with pytest.raises(CodeScoutError, match="no group 3. Set sft.group to one of: '1', '2'"):
        read_indices(tmp_path / "indices", 3)


def test_groups_in_a_run(tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", chats(4))
    (tmp_path / "indices").write_text("index,group,split\n3,long,a\n1,short,a\n0,long,b\n")
    subset = f"sft.rows={tmp_path / 'indices'}"
    rows, _, _ = encoded(tmp_path, path, subset, "sft.group=long")
    assert [row.task_id[-6:] for row in rows] == ["line 4", "line 1"]
    assert "the columns 'split'" in caplog.text
    assert "all are trained on" not in caplog.text
    assert len(encoded(tmp_path, path, subset)[0]) == 3
    assert "2 groups, and all are trained on. Set sft.group" in caplog.text

    for content, cause in (("[1]", "no column named `group`"), ("row,group\n1,a\n2,", "is empty")):
        (tmp_path / "indices").write_text(content)
        with pytest.raises(CodeScoutError, match=cause):
            encoded(tmp_path, path, subset, "sft.group=a")
    with pytest.raises(CodeScoutError, match="needs that file"):
        recipe(tmp_path, path, "sft.group=a")


def test_inspect_numbers_rows_as_it_takes_them(tmp_path):
    (tmp_path / "shards").mkdir()
    for shard in range(2):
        pq.write_table(pa.Table.from_pylist(chats(2)), tmp_path / "shards" / f"{shard}.parquet")
    for source, row, title in (
        (tmp_path / "shards" / "0.parquet", 0, "0.parquet, row 0: "),
        (tmp_path / "shards", 3, "shards, row 3 in 1.parquet: "),
        (write_jsonl(tmp_path / "a.jsonl", chats(2)), 0, "a.jsonl, line 1 (row 0): "),
    ):
        assert title in cli("inspect", source, "--model", "tiny-random", "--row", row)


def test_inspect_prints_no_escape_code(tmp_path):
    title = "\x1b]0;x\x07\u202e"
    good = {"messages": [USER | {"content": title, title: 1}, ANSWER]}
    path = write_jsonl(tmp_path / f"{title}.jsonl", [good, {title: 1}])
    shown = cli("inspect", path, "--model", "tiny-random", "--row", 0)
    refusal = cli("inspect", path, "--model", "tiny-random", succeeds=False)
    for text in (shown, refusal):
        assert r"\x1b]0;x\x07\u202e" in text
        assert not set(text) & set("\x1b\x07\u202e")
