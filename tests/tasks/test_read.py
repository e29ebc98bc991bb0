import json
import math

import pandas as pd
import pytest

from codescout_jax.data.order import task_order
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.read import read_tasks
from codescout_jax.tasks.task import Locations, Task
from tests.tasks.helpers import labels, task_row, write_jsonl


@pytest.fixture
def read(tmp_path):
    return lambda *rows: read_tasks(write_jsonl(tmp_path / "tasks.jsonl", rows))


@pytest.mark.parametrize(
    ("name", "count", "use_patch"),
    [
        ("swe_smith_validation.parquet", 100, True),
        ("swe_gym_validation.parquet", 100, False),
        ("swe_bench_lite.jsonl", 300, False),
    ],
)
def test_released_files(shared_data, name, count, use_patch):
    tasks = read_tasks(str(shared_data / "tasks" / name))
    assert len(tasks) == count
    assert all(
        task.use_patch == use_patch == (task.base_commit is None) and task.gold.files
        for task in tasks
    )


@pytest.mark.parametrize(
    ("columns", "applied"),
    [
        ({"repo": "swesmith/a__b.1234567"}, True),
        ({"repo": "swesmith/a__b.1234567", "use_patch": None}, True),
        ({"repo": "swesmith/a__b.1234567", "use_patch": "false"}, False),
        ({"repo": "a/b"}, False),
        ({"repo": "a/b", "use_patch": True}, True),
    ],
)
def test_whether_the_patch_is_applied(read, columns, applied):
    assert read(task_row(**columns))[0].use_patch is applied


@pytest.mark.parametrize("encode", [list, json.dumps])
def test_gold_is_what_was_edited(read, encode):
    changes = [
        labels("a.py", ["a.py:C"], ["a.py:C.f"]),
        labels("b.py"),
        {"file": "c.py", "changes": None},
        {"file": "d.py", "changes": {"added_modules": ["d.py:g"], "added_entities": ["d.py:g"]}},
    ]
    (task,) = read(task_row(file_changes=encode(changes), extra=1))
    assert task.gold == Locations({"a.py", "b.py", "c.py", "d.py"}, {"a.py:C"}, {"a.py:C.f"})
    assert task.row["extra"] == 1


def test_no_labels_differ_from_empty_labels(read):
    tasks = read(task_row("a"), task_row("b", file_changes=[]))
    assert [task.gold for task in tasks] == [None, Locations()]


def test_dropped_rows_are_counted(read, warnings_logged):
    empty = [task_row("b", problem_statement=" \n"), task_row("c", problem_statement=None)]
    tasks = read(task_row("a"), *empty, task_row("a", problem_statement="Again."), task_row(7))
    assert [(task.instance_id, task.problem_statement) for task in tasks] == [
        ("a", "It breaks."),
        ("7", "It breaks."),
    ]
    assert "2 row(s) with an empty" in warnings_logged.text
    assert "1 row(s) with the instance_id of an earlier row" in warnings_logged.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "a"}, r"line 1: 'instance_id' is missing \(found: id\)"),
        ({"instance_id": "a", "issue": "It breaks."}, "holds no tasks.*problem_statement"),
        (task_row(use_patch="maybe"), "'use_patch'"),
        (task_row(problem_statement="half of \ud83d"), "'problem_statement'"),
        (task_row(file_changes="[{'file': 'a.py'}]"), "'file_changes'"),
        (task_row(file_changes=["a.py"]), "'file_changes.0'.*object"),
        (task_row(file_changes=[labels("a.py", "a.py:f")]), "edited_modules'.*list"),
        (
            task_row(file_changes=[{"file": "a.py", "changes": {"edited_entity": []}}]),
            "mean 'edited_entities'",
        ),
    ],
)
def test_bad_rows_are_refused(read, row, message):
    with pytest.raises(CodeScoutError, match=message):
        read(row)


def epochs(size, seed, count=3):
    order = task_order([Task(str(n), "issue") for n in range(size)], seed)
    return [
        tuple(int(order(epoch * size + n).instance_id) for n in range(size))
        for epoch in range(count)
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 16, 17, 100])
def test_each_epoch_holds_each_task_once(size):
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs(size, seed=0))


def test_the_order_repeats_for_a_seed_and_no_two_epochs_or_seeds_share_it():
    assert epochs(50, 0) == epochs(50, 0)
    assert len({*epochs(50, 0), *epochs(50, 1), *epochs(50, -1)}) == 9


def test_the_order_has_no_end():
    assert task_order([Task("a", "issue")], 0)(10**12).instance_id == "a"
    with pytest.raises(CodeScoutError, match="no tasks"):
        task_order([], 0)


@pytest.mark.parametrize("form", ["json", "parquet"])
def test_gaps_from_pandas_are_missing_values(tmp_path, form, warnings_logged):
    full = task_row("a", repo="o/r", base_commit="abc", patch="p", use_patch=True, image_name="i")
    full |= {"test_patch": "t", "file_changes": [labels("a.py")]}
    frame = pd.DataFrame([full, task_row("b"), {"instance_id": "c"}])
    path = tmp_path / "tasks"
    if form == "json":
        write_jsonl(path, frame.to_dict("records"))
        assert "NaN" in path.read_text()
    else:
        frame.to_parquet(path)
    first, second = read_tasks(str(path))
    assert (first.use_patch, first.gold) == (True, Locations({"a.py"}))
    assert second == Task("b", "It breaks.")
    assert (second.row["image_name"], second.row["test_patch"]) == (None, None)
    assert "1 row(s) with an empty" in warnings_logged.text


@pytest.mark.parametrize(
    "entry",
    [
        {"edited_modules": ["a.py:C"], "edited_entities": ["a.py:C.f"]},
        {"edited_modules": ["a.py:C"], "edited_entities": ["a.py:C.f"], "changes": math.nan},
        {"edited_modules": ["a.py:C"], "changes": {"edited_entities": ["a.py:C.f"]}},
        {"changes": {"edited_modules": ["C"], "edited_entities": ["C.f"]}, "status": "modified"},
        {"file": " a.py ", "edited_modules": ["a.py:C ", ""], "edited_entities": [" a.py:C.f"]},
        {"changes": '{"edited_modules": ["a.py:C"], "edited_entities": ["a.py:C.f"]}'},
    ],
)
def test_other_ways_to_write_labels(read, entry):
    (task,) = read(task_row(file_changes=[{"file": "a.py"} | entry]))
    assert task.gold == Locations({"a.py"}, {"a.py:C"}, {"a.py:C.f"})


@pytest.mark.parametrize(
    ("entry", "columns", "message"),
    [
        ({"edited_functions": ["a.py:f"]}, {}, "'edited_functions'.* is unknown"),
        ({"edited_functions": ["a.py:f"], "edited_modules": ["a.py:f"]}, {}, "is unknown"),
        ({"change": {"edited_entities": ["a.py:f"]}}, {}, "'change'.* is unknown"),
        ({}, {"edited_entities": ["a.py:f"]}, "`edited_entities` is a column"),
        ({}, {"instance_id": math.nan}, "'instance_id'"),
    ],
)
def test_what_would_be_misread_is_refused(read, entry, columns, message):
    with pytest.raises(CodeScoutError, match=message):
        read(task_row(file_changes=[{"file": "a.py"} | entry]) | columns)
