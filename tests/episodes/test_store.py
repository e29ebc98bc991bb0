import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.episodes.store import read_groups, read_table, write_groups
from codescout_jax.errors import CodeScoutError
from tests.episodes.helpers import make_call, random_episodes


def plain(group):
    def fields(call):
        return {name: np.asarray(value).tolist() for name, value in vars(call).items()}

    return group.key, [
        vars(episode) | {"calls": list(map(fields, episode.calls))} for episode in group.episodes
    ]


@given(seed=st.integers(0, 10**6))
def test_episodes_come_back_whole(tmp_path_factory, seed):
    path = tmp_path_factory.mktemp("store") / "episodes.parquet"
    episodes = random_episodes(np.random.default_rng(seed), 4)
    episodes[0].messages = [{"role": "tool", "content": "\0\ud800é"}]
    episodes[0].untrained = "turn_limit"
    failed = Episode("lost", ending=Ending.FAILED, info={"error": "No disk."})
    groups = [Group("same", episodes[:2]), Group("same", [*episodes[2:], failed])]
    write_groups(path, groups)
    assert list(map(plain, read_groups(path))) == list(map(plain, groups))


def test_a_prompt_that_extends_an_earlier_call_is_not_stored_again(tmp_path):
    tokens = np.arange(1000)
    calls = [make_call(tokens[:end], tokens[end : end + 10]) for end in range(90, 1000, 100)]
    write_groups(tmp_path / "e.parquet", [Group("g", [Episode("t", calls)])])
    (stored,) = read_table(tmp_path / "e.parquet")["calls"].to_pylist()
    assert sum(len(call["prompt_rest"]) + len(call["sampled"]) for call in stored) == 1000


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "e.parquet"
    write_groups(path, [])
    pq.write_table(
        pq.read_table(path).replace_schema_metadata({"codescout.episodes.version": "2"}), path
    )
    with pytest.raises(CodeScoutError, match="format 2. Upgrade"):
        read_groups(path)
