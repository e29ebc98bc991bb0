"""Conversations as people have them."""

import gc
import json
import logging
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.chat.conversations import normalize_messages, normalize_tools
from codescout_jax.data.conversations import read_conversations
from codescout_jax.data.indices import read_indices
from codescout_jax.errors import CodeScoutError
from tests.chat.helpers import TOOLS, tiny_chat
from tests.data.helpers import as_lists, chats, encoded, write_jsonl


def call(arguments):
    return {"type": "function", "function": {"name": "terminal", "arguments": arguments}}


CLEAN = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Find é."},
    {"role": "assistant", "content": "", "tool_calls": [call({"command": "ls"}), call({"n": 3})]},
    {"role": "tool", "content": "a.py"},
    {"role": "assistant", "content": "In a.py.", "reasoning_content": "Only one."},
]
OPENAI = [
    {
        "role": "Developer",
        "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}],
    },
    {"role": " USER ", "content": "Find é.", "tool_calls": None},
    {
        "role": "Assistant",
        "content": None,
        "tool_calls": [call('{"command":"ls"}') | {"id": "1"}, call('{"n":3}')],
    },
    {"role": "tool", "tool_call_id": "1", "content": "a.py"},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Only one."}, "In a.py."],
        "tool_calls": [],
    },
]
SHAREGPT = [
    {"from": "human", "value": "Find é."},
    {
        "from": "function_call",
        "value": json.dumps([own["function"] for own in CLEAN[2]["tool_calls"]]),
    },
    {"from": "observation", "value": "a.py"},
    {"from": "gpt", "value": "<think>\nOnly one.\n</think>\n\nIn a.py."},
]
LINE = json.dumps({"messages": CLEAN, "tools": TOOLS})


def parquet(row):
    return lambda path: pq.write_table(pa.Table.from_pylist([row, row]), path)


def text(content, encoding="utf-8"):
    return lambda path: path.write_bytes(content.encode(encoding))


@pytest.mark.parametrize(
    "write",
    [
        text(f"\ufeff\r\n{LINE}\r\n\r\n  \r\n{LINE}"),
        text(f"{LINE}\n{LINE}\n", "utf-16"),
        text(
            json.dumps([{"conversations": OPENAI, "tools": [TOOLS[0]["function"]]}] * 2, indent=2)
        ),
        text(
            json.dumps(
                [{"conversations": SHAREGPT, "system": "Be brief.", "tools": json.dumps(TOOLS)}] * 2
            )
        ),
        parquet({"messages": json.dumps(OPENAI), "tools": json.dumps(TOOLS)}),
        # Each call's arguments gain the other's key, as null.
        parquet({"messages": CLEAN, "tools": TOOLS}),
    ],
)
def test_every_spelling_gives_the_same_tokens_and_fingerprint(tmp_path, write):
    (tmp_path / "clean").write_text(f"{LINE}\n{LINE}\n")
    write(tmp_path / "other")
    clean, _, fingerprint = encoded(tmp_path, tmp_path / "clean", "sft.max_tokens=512")
    other, _, own = encoded(tmp_path, tmp_path / "other", "sft.max_tokens=512")
    assert [as_lists(row) for row in other] == [as_lists(row) for row in clean]
    assert own == fingerprint
    assert [tiny_chat().encoder.decode(own.sampled) for own in other[1].calls] == [
        '<tool_call>\n{"name": "terminal", "arguments": {"command": "ls"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "terminal", "arguments": {"n": 3}}\n</tool_call><|im_end|>\n',
        "<think>\nOnly one.\n</think>\n\nIn a.py.<|im_end|>\n",
    ]


USER = {"role": "user", "content": "?"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "?"}, "no `messages` or `conversations`. Its fields are: text"),
        ({"messages": []}, "no messages"),
        ({"messages": "hello"}, "must be a list or its JSON"),
        ({"messages": [USER]}, "no assistant turn"),
        ({"messages": CLEAN[2:]}, "starts with an assistant turn"),
        (
            {"messages": [USER, {"role": "narrator", "content": "."}]},
            "Message 2 has the role 'narrator'",
        ),
        ({"messages": [USER, {"role": "assistant", "text": "."}]}, "Message 2 has no `content`"),
        (
            {"messages": [USER, {"role": "assistant", "content": ".", "weight": 0.5}]},
            "Message 2 has a `weight`",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "part of type 'image_url'",
        ),
        (
            {"messages": [USER, {"role": "assistant", "tool_calls": [call('{"a":')]}]},
            "tool call 1: `arguments`",
        ),
        ({"messages": CLEAN, "tools": [{"description": "."}]}, "Tool 1 has no function `name`"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, row, cause):
    with pytest.raises(CodeScoutError, match=f"rows.jsonl, line 3.*{cause}"):
        encoded(tmp_path, write_jsonl(tmp_path / "rows.jsonl", [*chats(2), row]))


WORDS = (
    "role from content value tool_calls function name arguments parameters properties type text "
    "reasoning"
)
ATOMS = st.sampled_from([None, 0, "", "{}", "[1]", "assistant", "function_call", "user", "text"])
VALUES = st.recursive(
    ATOMS, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(WORDS.split()), v)
)


@given(st.dictionaries(st.sampled_from(WORDS.split()), VALUES, max_size=3))
def test_any_value_is_refused_clearly_or_reaches_a_fixed_point(fields):
    for normalize, base in (
        (normalize_messages, CLEAN[2]),
        (normalize_tools, TOOLS[0]["function"]),
    ):
        try:
            once = normalize([base | fields])
        except CodeScoutError:
            continue
        assert normalize(once) == once


@pytest.mark.parametrize(
    "content",
    [
        "[7, 0, 3]",
        '{"name": "a", "indices": [7, "0", 3.0]}',
        "7\n0\n3",
        "7, 0, 3\n",
        "sep=;\n# Group 1, by length\nrow\n7\n0\n3\n",
        "\ufeffidx\r\n7\r\n\r\n0\r\n3\r\n",
        ",row_index,score\n0,7,0.5\n1,0,0.1\n2,3,0.2\n",
        'name;Index\n"a, b";7\nc;0\nd;3\n;\n',
        "index\ttags\n7\ta,b,c\n0\td,e,f\n3\tg,h,i\n",
        "index\tfiles\n7\t['a.py', 'b.py', 'c.py']\n0\t['d.py']\n3\t[]",
        "index,note\n7,it's; 'x'; y\n0,b\n3,c",
        "index\n7;\n0;\n3;",
        "index;score, mean\n7;1\n0;2\n3;3\n",
        "index;score;note\n7;0,5\n0;0,1;late\n3;0,2\n",
    ],
)
def test_index_files(tmp_path, content):
    (tmp_path / "indices").write_bytes(content.encode())
    assert read_indices(tmp_path / "indices") == [7, 0, 3]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[]", "lists no row"),
        ("[1, -2]", "item 2: -2 is not a row index"),
        ("[true]", "item 1"),
        ("row\n1\n2.5\n", "line 3: '2.5'"),
        ("row\n1\n1,000\n", "not 1,000"),
        ("0,7\n1,3\n", "several columns and no header"),
        ("a,b\n0,7\n", "named `index`"),
        ('{"a": [1], "b": [2]}', "named `index`"),
        ("[0, 5]", "asks for row 5, but .* has 5 rows"),
    ],
)
def test_doubtful_index_files_are_refused(tmp_path, content, cause):
    (tmp_path / "indices").write_text(content)
    with pytest.raises(CodeScoutError, match=cause):
        encoded(
            tmp_path,
            write_jsonl(tmp_path / "rows.jsonl", chats(5)),
            f"sft.rows={tmp_path / 'indices'}",
        )


def test_a_subset_is_the_file_of_those_rows_in_that_order(tmp_path):
    pool = [*chats(8), {"broken": "but not chosen"}]
    (tmp_path / "indices").write_text("[7, 0, 3, 0]")
    subset, _, _ = encoded(
        tmp_path, write_jsonl(tmp_path / "pool.jsonl", pool), f"sft.rows={tmp_path / 'indices'}"
    )
    own, _, _ = encoded(
        tmp_path, write_jsonl(tmp_path / "own.jsonl", [pool[index] for index in (7, 0, 3, 0)])
    )
    assert [as_lists(row) for row in subset] == [as_lists(row) for row in own]


def test_the_fingerprint_follows_content_and_order(tmp_path):
    rows, edited = chats(4), chats(4)
    edited[2]["messages"][0]["content"] += "!"
    found = {
        encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", own))[2]
        for own in (rows, rows[::-1], edited)
    }
    for indices in ("[1, 2]", "[2, 1]"):
        (tmp_path / "indices").write_text(indices)
        found.add(encoded(tmp_path, tmp_path / "a.jsonl", f"sft.rows={tmp_path / 'indices'}")[2])
    assert len(found) == 5


def test_held_out_rows_leave_training_in_its_order(tmp_path):
    train, held, _ = encoded(
        tmp_path, write_jsonl(tmp_path / "rows.jsonl", chats(9)), "data.holdout=3"
    )
    train, held = ([int(row.task_id[-1]) for row in rows] for rows in (train, held))
    assert (len(held), train) == (3, [line for line in range(1, 10) if line not in held])


def test_cut_rows_are_counted_and_a_mask_with_nothing_in_it_is_an_error(tmp_path, caplog):
    def row(asked, answered):
        return {
            "messages": [
                USER | {"content": "u" * asked},
                {"role": "assistant", "content": "a" * answered},
            ]
        }

    # The headers take 19 tokens, and the end of a turn 2.
    path = write_jsonl(tmp_path / "rows.jsonl", [row(1, 8), row(1, 18), row(20, 3)])
    with caplog.at_level(logging.WARNING):
        encoded(tmp_path, path, "sft.max_tokens=30")
    cut = "2 of them are cut at 30 tokens (sft.max_tokens)"
    assert f"{cut}, which loses 15 assistant tokens; 1 keep none" in caplog.text
    with pytest.raises(CodeScoutError, match="Raise sft.max_tokens"):
        encoded(tmp_path, path, "sft.max_tokens=20")


def test_ten_times_the_rows_take_no_more_memory(tmp_path):
    def held_and_peak(count):
        row = {"messages": [USER, {"role": "assistant", "content": "a" * 200}], "log": "x" * 50_000}
        path = write_jsonl(tmp_path / "rows.jsonl", [row] * count)
        tracemalloc.start()
        try:
            rows, _, _ = encoded(tmp_path, path)
            gc.collect()
            assert len(rows) == count
            return np.array(tracemalloc.get_traced_memory())
        finally:
            tracemalloc.stop()

    held_and_peak(1)
    # Python's own caches vary by some 40 kB a run, so it takes many rows to see what one costs.
    held, peak = (held_and_peak(1000) - held_and_peak(100)) / 900
    assert held < 400  # a row's ids alone are 880 bytes
    assert peak < 5000  # and its text 50,000


def test_a_parquet_row_group_is_never_held_whole(tmp_path):
    draw = random.Random(0)
    table = pa.table({"messages": [draw.randbytes(2000).hex() for _ in range(10_000)]})
    pq.write_table(table, tmp_path / "rows.parquet", compression="none")
    before = pa.total_allocated_bytes()
    held = max(
        pa.total_allocated_bytes() - before for _ in read_conversations(tmp_path / "rows.parquet")
    )
    assert held < table.nbytes / 2
