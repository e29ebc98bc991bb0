import math

import pytest

from codescout_jax.tasks.digest import fingerprints
from codescout_jax.tasks.read import parse_task
from codescout_jax.tasks.rows import Row
from tests.tasks.helpers import task_row

ROW = task_row(repo="o/r", image_name="one", answer={"value": 1, "unit": "m"})


def of(row):
    return fingerprints([parse_task(Row(row, "here"))])


@pytest.mark.parametrize(
    "change", [{"image_name": "two"}, {"answer": {"value": 2, "unit": "m"}}, {"new": 0}]
)
def test_a_checkpoint_does_not_fit_tasks_with_another_column(change):
    assert of(ROW)[0] not in of(ROW | change)


def test_how_a_row_is_written_does_not_count():
    rewritten = dict(reversed(ROW.items())) | {"answer": {"unit": "m", "value": 1}}
    assert of(rewritten | {"gap": None, "other_gap": math.nan})[0] == of(ROW)[0]


def test_the_releases_hashes_still_fit_rows_with_own_columns_and_nan():
    row = ROW | dict.fromkeys(("patch", "test_patch", "FAIL_TO_PASS"), math.nan)
    # Computed by the release, for a run and for an evaluation.
    assert "bd81a185ae664757bccd5e7cc5e0bc458d4939cf2dcb4f9377356b1d46e28429" in of(row)
    assert "3e9a8ab3c2c4c065" in of(row)
