"""What a resume keeps: the model's commit, the schedule, and all that was logged."""

import json
import shutil
from contextlib import closing

import huggingface_hub
import pytest

from codescout_jax.config.load import load_config
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.runs.claim import claim, write_config
from codescout_jax.runs.folder import RunFolder
from codescout_jax.runs.origin import Origin
from codescout_jax.runs.recorder import Recorder

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


def config_of(folder, *overrides):
    return load_config("smoke", [f"run_dir={folder.path}", *overrides])


def log_steps(folder, steps):
    folder.checkpoints.mkdir(exist_ok=True)
    folder.episodes.mkdir(exist_ok=True)
    lines = [json.dumps({"stage": "rl", "step": step}) + "\n" for step in range(1, steps + 1)]
    folder.metrics.write_text("".join(lines))
    for step in range(1, steps + 1):
        folder.episode_file("rl", step).write_text(str(step))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("steps", "lose"),
    [
        (3, lambda folder: folder.checkpoints.rmdir()),
        (3, lambda folder: folder.export().mkdir(parents=True)),
        (33, lambda folder: None),
    ],
    ids=["folder deleted", "emptied after the end", "emptied after two saves"],
)
def test_a_run_that_lost_its_checkpoints_is_refused_and_left_as_it_is(folder, steps, lose):
    with claim(config_of(folder)):
        log_steps(folder, steps)
    lose(folder)
    before = contents(folder.path)
    with pytest.raises(CodeScoutError, match=f"step {steps}, but .* holds no checkpoint"):  # noqa: SIM117
        with claim(config_of(folder, "steps=99")):
            pass
    assert contents(folder.path) == before


@pytest.mark.parametrize("resumed_step", [0, 2])
def test_what_a_resume_takes_again_is_set_aside(folder, resumed_step, warnings):
    with claim(config_of(folder)):
        log_steps(folder, 4)
    written = folder.metrics.read_bytes()
    for _ in range(2):  # The second time, there is nothing to set aside.
        with claim(config_of(folder)), closing(Recorder(folder, resumed_step)) as recorder:
            assert len(recorder.lines) == len(folder.episode_files()) == resumed_step
    (abandoned,) = map(RunFolder, folder.path.glob("abandoned/*"))
    assert abandoned.metrics.read_bytes() == written
    assert [step for _, step in abandoned.episode_files()] == list(range(resumed_step + 1, 5))
    assert str(abandoned.path) in warnings.text


def test_a_resume_reads_past_blank_and_damaged_lines_and_keeps_a_copy(folder, warnings):
    with claim(config_of(folder)):
        log_steps(folder, 2)
    first, second = folder.metrics.read_bytes().splitlines()
    written = b"\xef\xbb\xbf" + first + b"\r\n\n\0\0\xff\n" + second
    folder.metrics.write_bytes(written)
    with claim(config_of(folder)), closing(Recorder(folder, 2)) as recorder:
        assert [line["step"] for line in recorder.lines] == [1, 2]
    assert warnings.text.count("the first at line 3") == 1
    assert (folder.path / "abandoned/1/metrics.jsonl").read_bytes() == written


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """A hub cache with two commits of one model, read offline by the hub's own client."""
    cached = tmp_path / "hub" / "models--owner--name"
    for commit in (OLD, NEW):
        shutil.copytree(tiny.cached_folder(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(OLD)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return cached / "refs"


def begin(folder, *overrides):
    config = config_of(folder, "model.path=owner/name", *overrides)
    with claim(config) as origin:
        base = origin.open_base(config.model)
        write_config(config, Origin(config.model.revision, base.commit, 4, 10))
    return base.commit


@pytest.mark.parametrize("stored", ["proxy/calls.sqlite", "checkpoints/1/weights"])
def test_a_run_keeps_its_commit_when_the_branch_moves(folder, branches, stored):
    assert begin(folder) == OLD
    (folder.path / stored).parent.mkdir(parents=True)
    (folder.path / stored).touch()
    (branches / "main").write_text(NEW)
    assert begin(folder) == begin(folder, f"model.revision={OLD}") == OLD
    with pytest.raises(CodeScoutError, match=f"Set model.revision={OLD}"):
        begin(folder, f"model.revision={NEW}")


def test_a_run_that_stored_nothing_follows_the_branch(folder, branches):
    begin(folder)
    (branches / "main").write_text(NEW)
    assert begin(folder) == NEW


@pytest.mark.parametrize(("saved", "rl_steps"), [(4, None), (5, 10)])
def test_the_warm_up_is_fixed_only_once_rl_has_been_saved(folder, branches, saved, rl_steps):
    begin(folder)
    (folder.checkpoints / str(saved)).mkdir(parents=True)
    with claim(config_of(folder, "model.path=owner/name", "steps=99")) as origin:
        assert origin == Origin(None, OLD, 4, rl_steps)
