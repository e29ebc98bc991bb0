import gzip
import json

import huggingface_hub.constants
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks import rows as rows_module
from codescout_jax.tasks.rows import read_rows, write_rows
from tests.tasks.helpers import write_jsonl

ROWS = [{"id": 1, "text": "é\u2028\x85 line\n"}, {"id": 2, "text": "b"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXT = "\n".join(LINES)


def values(source):
    return [row.values for row in read_rows(source)]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        ("\r\n \r\n" + "\r\n\r\n".join(LINES) + "\r\n").encode(),
        "\r".join(LINES).encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode(),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    ],
    ids=["plain", "bom", "utf-16", "gzip", "crlf", "cr", "joined", "list", "indented-list", "jq"],
)
def test_every_way_of_saving_json_gives_the_same_rows(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    assert values(tmp_path / "rows") == ROWS


def test_parquet_rows_are_numbered_across_batches(tmp_path):
    pq.write_table(pa.table({"id": range(600)}), tmp_path / "a.parquet", row_group_size=100)
    rows = list(read_rows(tmp_path / "a.parquet"))
    assert [row.values["id"] for row in rows] == list(range(600))
    assert rows[-1].place.endswith("a.parquet, row 600")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": ', "line 3: not valid JSON"),
        (b'\n[\n{"a": 1},\n{"a" 2}]', "line 4: not valid JSON"),
        (b'{"a": 1}\n"text"\n', "line 2: a row must be a JSON object"),
        (b'[{"a": 1}, 3]', "item 2: a row must be"),
        (b"id,text\n1,a\n", "line 1: not valid JSON"),
        (b'{"a": "caf\xe9"}', "Save it as UTF-8"),
        (b"PAR1 cut off", "damaged parquet"),
        (gzip.compress(TEXT.encode())[:-12], "Can't read"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(CodeScoutError, match=message):
        values(tmp_path / "rows.jsonl")


def test_the_size_limit_is_on_a_line_not_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_JSON_CHARS", 50)
    assert len(values(write_jsonl(tmp_path / "a.jsonl", [{"a": 1}] * 100))) == 100
    with pytest.raises(CodeScoutError, match="line 2: over 50 characters"):
        values(write_jsonl(tmp_path / "a.jsonl", [{}, {"a": "x" * 50}]))


def test_shards_are_read_in_numeric_order_without_metadata(tmp_path):
    for number in (10, 2, 1):
        write_jsonl(tmp_path / f"part{number}.jsonl", [{"id": number}])
    write_jsonl(tmp_path / "dataset_info.json", [{"id": 0}])
    write_jsonl(tmp_path / ".cache" / "x.json", [{"id": 0}])
    assert values(tmp_path) == [{"id": 1}, {"id": 2}, {"id": 10}]


@pytest.mark.parametrize(
    "layout", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "py/{}/0.jsonl", "py_{}.jsonl"]
)
def test_splits_are_never_mixed(tmp_path, layout):
    for split in ("train", "test"):
        write_jsonl(tmp_path / layout.format(split), [{"split": split}])
    assert values(f"{tmp_path}:test") == [{"split": "test"}]
    with pytest.raises(CodeScoutError, match="several splits.*test.*train"):
        values(tmp_path)
    with pytest.raises(CodeScoutError, match="no split 'dev'"):
        values(f"{tmp_path}:dev")


def test_a_hub_data_set_is_found_by_split_and_revision(tmp_path, monkeypatch):
    """The real client, offline, on a cache in the hub's layout."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    home = tmp_path / "datasets--owner--name"
    (home / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v2", "b" * 40)):
        (home / "refs" / revision).write_text(commit)
        for split in ("train", "test"):
            write_jsonl(
                home / "snapshots" / commit / f"data/{split}-00000-of-00001.jsonl",
                [{revision: split}],
            )
    assert values("owner/name:train") == [{"main": "train"}]
    assert values("owner/name@v2:test") == [{"v2": "test"}]
    with pytest.raises(CodeScoutError, match="not a local path, and the hub"):
        values("owner/other")


@pytest.mark.parametrize("source", ["data/typo.parquet", "/no/such/folder", "typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(source):
    with pytest.raises(CodeScoutError, match="does not exist"):
        values(source)


@given(
    rows=st.lists(
        st.dictionaries(st.text(), st.text() | st.integers() | st.none(), max_size=3), max_size=4
    )
)
def test_written_rows_read_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round-trip.jsonl"
    assert write_rows(rows, path) == len(rows)
    assert values(path) == rows


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_rows(ROWS, tmp_path / "a.jsonl")
    with pytest.raises(ZeroDivisionError):
        write_rows(({"a": 1 / n} for n in (1, 0)), tmp_path / "a.jsonl")
    assert values(tmp_path / "a.jsonl") == ROWS
    assert len(list(tmp_path.iterdir())) == 1
