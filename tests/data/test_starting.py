"""SFT starts fast: the cache, the workers, and rows that are packed in linear time."""

import copy
import logging
import os
import random
import tracemalloc

import pytest

from codescout_jax.chat.template import Chat
from codescout_jax.data import cache, workers
from codescout_jax.data.encoding import demonstration
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.training.inputs import load_inputs
from tests.chat.helpers import tiny_chat
from tests.data.helpers import as_lists, chats, encoded, recipe, rows_of, write_jsonl

USER = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "<think>\nhm\n</think>\n\nls"}


@pytest.fixture
def encodings(monkeypatch):
    """The names of the rows that were encoded."""
    names = []
    submit = workers.Workers.submit

    def counting(self, written):
        names.append(written.name)
        return submit(self, written)

    monkeypatch.setattr(workers.Workers, "submit", counting)
    return names


def cache_files(folder):
    return sorted(folder.rglob("*.rows1"))


def test_only_new_content_is_encoded(tmp_path, encodings):
    def start(run, path):
        config = recipe(tmp_path / run, path, f"repos.cache_dir={tmp_path / 'cache'}")
        encodings.clear()
        return load_inputs(config, Chat.load(tiny.cached_folder()))

    rows = chats(5)
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    first = start("one", path)
    assert len(encodings) == 5
    again = start("one", path)
    assert (encodings, again.fingerprint.digest) == ([], first.fingerprint.digest)
    assert list(map(as_lists, again.sft_rows)) == list(map(as_lists, first.sft_rows))

    rows[1]["messages"][1]["loss"] = False
    rows[1]["messages"] += [USER, ANSWER]
    other = write_jsonl(tmp_path / "b.jsonl", rows[::-1])
    assert start("two", other).sft_rows[0].task_id == f"{other}, line 1"
    assert encodings == [f"{other}, line 4"]


def test_no_row_is_taken_from_another_template_tokenizer_or_history(tmp_path):
    from transformers import PreTrainedTokenizerFast

    messages = [USER, ANSWER, USER, ANSWER]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny.cached_folder())
    # These differ only where a conversation is longer than any probe.
    tokenizer.chat_template = "{{ mark * (messages|length > 1) }}" + tokenizer.chat_template
    larger = copy.deepcopy(tokenizer)
    larger.add_tokens(["ls"])
    reworded = copy.deepcopy(tokenizer)
    reworded.chat_template = "{{ '!' * (messages|length > 1) }}" + tokenizer.chat_template
    seen = []
    for own, mark, history in (
        (tokenizer, "a", "verbatim"),
        (tokenizer, "a", "template"),
        (tokenizer, "b", "template"),
        (larger, "b", "template"),
        (reworded, "b", "template"),
    ):
        chat = Chat(own, {"mark": mark})
        [row], _, _ = rows_of(recipe(tmp_path, path, f"sft.history={history}"), chat)
        assert as_lists(row) == as_lists(demonstration(chat, "row", messages, (), history))
        assert as_lists(row) not in seen
        seen.append(as_lists(row))


@pytest.mark.parametrize(
    ("damage", "is_named"),
    [
        (lambda raw: raw[:-9], False),  # as a killed run leaves it
        (lambda raw: bytes(len(raw)), False),
        (lambda raw: raw[:-4] + b"\x07\0\0\0", True),
    ],
)
def test_a_damaged_cache_is_mended(tmp_path, caplog, encodings, damage, is_named):
    path = write_jsonl(tmp_path / "a.jsonl", chats(3))
    _, _, fingerprint = encoded(tmp_path, path)
    [file] = cache_files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert encoded(tmp_path, path)[2] == fingerprint
    assert ("were damaged" in caplog.text) == is_named
    encodings.clear()
    assert (encoded(tmp_path, path)[2], encodings) == (fingerprint, [])


def test_a_cache_that_cannot_be_written_is_named(tmp_path, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "conversations").touch()
    assert len(encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", chats(3)))[0]) == 3
    assert caplog.text.count("a resume will encode them again") == 1


def test_a_full_cache_keeps_the_rows_in_use(tmp_path, monkeypatch, encodings):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    for seed in (0, 1, 1):
        encodings.clear()
        encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", chats(2, seed)))
    assert (len(cache_files(tmp_path)), encodings) == (1, [])


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(workers, "SECONDS_ALONE", 0)


def test_workers_give_the_same_rows_and_the_same_errors(tmp_path, two_workers):
    rows = chats(40)
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    expected = [as_lists(demonstration(tiny_chat(), "row", row["messages"])) for row in rows]
    assert list(map(as_lists, encoded(tmp_path, path)[0])) == expected
    write_jsonl(path, [*rows, {"messages": [USER]}])
    with pytest.raises(CodeScoutError, match="line 41 has no assistant turn"):
        encoded(tmp_path, path)


def test_a_worker_that_dies_is_named(tmp_path, two_workers, monkeypatch):
    start = workers._start

    def doomed():
        process = start()
        process.kill()
        return process

    monkeypatch.setattr(workers, "_start", doomed)
    with pytest.raises(CodeScoutError, match="line 1: the process .* ended with code -9"):
        encoded(tmp_path, write_jsonl(tmp_path / "a.jsonl", chats(3)))


@pytest.mark.parametrize("history", ["verbatim", "template"])
def test_a_stored_row_is_the_row_that_was_encoded(tmp_path, history):
    draw = random.Random(0)
    rows = chats(30)
    for row in rows:
        for message in row["messages"][1:-1:2]:
            message["train"] = draw.random() < 0.7
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    stored, _, _ = encoded(tmp_path, path, f"sft.history={history}")
    for own, row in zip(stored, rows, strict=True):
        assert as_lists(own) == as_lists(
            demonstration(tiny_chat(), "row", row["messages"], (), history)
        )


def test_four_times_the_turns_take_about_four_times_the_memory(tmp_path):
    def peak(turns):
        path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [USER, ANSWER] * turns}])
        config = recipe(tmp_path, path)
        tracemalloc.start()
        try:
            [row], _, _ = rows_of(config, tiny_chat())
            assert len(row.calls) == turns
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(400) < 6 * peak(100)


CALLS = [{"id": own, "name": "f", "args": {"n": own}} for own in "ab"]
CORRECTED = [
    USER,
    {"role": "assistant", "content": "", "thinking": "hm", "tool_calls": CALLS, "loss": False},
    {"role": "tool", "tool_call_id": "b", "content": "B"},
    {"role": "tool", "tool_call_id": "a", "content": "A"},
    ANSWER,
]


@pytest.mark.parametrize(
    ("rows", "released", "is_corrected"),
    [
        (chats(4), "516f3afe7ec91a49a3563dcbc5ee31aea6c9a7039435fe3d94293989883361e0", False),
        (
            [{"messages": CORRECTED, "system_prompt": "Hi."}],
            "6eae22abe9d541cc68f7838573fe6f7adaae6972540f1cf2533e1c48f0c99ff1",
            True,
        ),
    ],
)
def test_a_released_run_knows_its_data(tmp_path, caplog, rows, released, is_corrected):
    """`released` is what version 0.1 put in a checkpoint for these rows."""
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    config = recipe(tmp_path, path, "sft.max_tokens=512", f"repos.cache_dir={tmp_path}")
    fingerprint = load_inputs(config, tiny_chat()).fingerprint
    with caplog.at_level(logging.WARNING):
        assert fingerprint.matches(released)
    assert ("From here on they are used" in caplog.text) == is_corrected
    assert not fingerprint.matches("0" * 64)
