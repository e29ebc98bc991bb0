import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_softmax

from codescout_jax.engines.sglang.proof import disguise, loud_tensors, prove
from codescout_jax.engines.sglang.weights import WeightStore, verify
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.host_copy import host_tensors
from codescout_jax.models.published import as_published
from codescout_jax.models.save import hf_shapes, hf_tensors, write_weights
from tests.models.helpers import load, mesh_of, reference_logits, save_reference

MANIFEST = {"a": (2, 3), "b": (4,)}


def tensors(dtype=np.float32, **changes):
    whole = {name: np.ones(shape, dtype) for name, shape in MANIFEST.items()} | changes
    return [(name, tensor) for name, tensor in whole.items() if tensor is not None]


@pytest.mark.parametrize("shard_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": None}, "1 missing, such as a"),
        ({"c": np.ones(1, np.float32)}, "1 unknown, such as c"),
        ({"a": np.ones((3, 2), np.float32)}, "wrong shape or type, such as a"),
        ({"b": np.ones(4, ml_dtypes.bfloat16)}, "wrong shape or type, such as b"),
    ],
)
def test_files_that_are_not_the_model_are_caught(tmp_path, shard_bytes, changes, message):
    write_weights(tensors(**changes), tmp_path, shard_bytes)
    with pytest.raises(CodeScoutError, match=message):
        verify(tmp_path, MANIFEST, "float32")


@pytest.mark.parametrize("damage", ["cut short", "removed", "left out of the index"])
def test_a_damaged_shard_is_caught(tmp_path, damage):
    write_weights(tensors(ml_dtypes.bfloat16), tmp_path, 1)
    verify(tmp_path, MANIFEST, "bfloat16")
    first, last = sorted(tmp_path.glob("*.safetensors"))
    if damage == "cut short":
        last.write_bytes(last.read_bytes()[:-1])
    elif damage == "removed":
        last.unlink()
    else:
        (tmp_path / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"a": first.name}})
        )
    with pytest.raises(CodeScoutError, match="no server got them"):
        verify(tmp_path, MANIFEST, "bfloat16")


def test_too_little_room_is_found_at_the_start(tmp_path):
    with pytest.raises(CodeScoutError, match=r"take 4000000.00 GB.*engine.weights_dir"):
        WeightStore(tmp_path, {"huge": (10**15,)}, "bfloat16")


@pytest.mark.parametrize("watchdog_dies_too", [False, True])
def test_a_killed_trainer_s_weights_are_removed_and_a_live_one_s_are_not(
    tmp_path, watchdog_dies_too
):
    program = (
        "import pathlib, sys; from codescout_jax.engines.sglang.weights import WeightStore;"
        "store = WeightStore(pathlib.Path(sys.argv[1]), {}, 'float32');"
        "print(store._watchdog.group, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        watchdog = int(run.stdout.readline())
        WeightStore(tmp_path, MANIFEST, "float32").close()
        (folder,) = tmp_path.iterdir()
        if watchdog_dies_too:
            os.kill(watchdog, signal.SIGKILL)
        run.kill()
    if watchdog_dies_too:
        assert folder.exists()
        WeightStore(tmp_path, MANIFEST, "float32").close()
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "tied"), [("qwen3", True), ("qwen3_moe", False), ("llama", False), ("qwen2", True)]
)
def test_the_disguise_is_the_same_model_only_when_all_of_it_arrives(tmp_path, family, tied):
    import torch
    import transformers

    reference = save_reference(tmp_path, family, tie_word_embeddings=tied, num_hidden_layers=1)
    model = load(tmp_path)
    true = dict(hf_tensors(model, "float32"))
    disguised = dict(disguise(true.items(), hf_shapes(model.config)))
    probe = np.random.default_rng(0).integers(264, size=64)

    def gap(weights):
        state = {name: torch.tensor(tensor) for name, tensor in weights.items()}
        loaded = type(reference).from_pretrained(None, config=reference.config, state_dict=state)
        moved = np.roll(reference_logits(loaded, (probe + 1) % 264), -1, axis=1)
        return np.abs(moved - reference_logits(reference, probe)).mean()

    transformers.logging.disable_progress_bar()
    assert gap(disguised) < 1e-6
    unseen = [name for name in true if gap(disguised | {name: true[name]}) < 1e-3]
    assert unseen == (["model.norm.weight"] if tied else [])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_shards_written_in_parallel_from_the_devices_pieces_are_the_model(tmp_path, family):
    save_reference(tmp_path / "model", family, tie_word_embeddings=False)
    model = load(tmp_path / "model", mesh_of(data=2, fsdp=2, tensor=2))
    copy = host_tensors(model, "float32")
    for weight in model.weights().values():
        weight.delete()  # As the trainer's next update does.
    write_weights(copy, tmp_path, shard_bytes=20_000, threads=4)

    files = list(tmp_path.glob("*.safetensors"))
    written = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len(files) > 4
    np.testing.assert_equal(written, load_file(tmp_path / "model" / "model.safetensors"))


def test_shards_are_written_at_once_and_one_failure_is_raised(tmp_path):
    together = threading.Barrier(3, timeout=30)

    class Waits:
        nbytes = 4

        def __array__(self, dtype=None, copy=None):
            if together.wait() == 1:
                raise OSError("No space left")
            return np.ones(1, np.float32)

    with pytest.raises(OSError, match="No space left"):
        write_weights([(name, Waits()) for name in "abc"], tmp_path, shard_bytes=4, threads=3)


def test_no_tensor_of_a_hybrid_can_be_passed_over_unseen(tmp_path):
    """The server here is transformers, and it ignores one kind of tensor."""
    import torch

    options = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    reference = save_reference(tmp_path, "qwen3_5_moe_text", **options)
    model = load(tmp_path)
    true = dict(hf_tensors(model, "float32"))
    manifest = hf_shapes(model.config)

    async def proof(ignored):
        held = dict(true)

        async def take(tensors):
            held.update({name: own for name, own in tensors.items() if kind(name) != ignored})
            published = as_published(held.items(), model.config, has_tower=False)
            reference.load_state_dict({name: torch.tensor(own) for name, own in published})

        async def score(tokens, seconds):
            logprobs = log_softmax(reference_logits(reference, tokens), -1)
            return logprobs[np.arange(len(tokens) - 1), tokens[1:]]

        server = SimpleNamespace(load=take, client=SimpleNamespace(score=score, url="URL"))
        disguised = dict(disguise(true.items(), manifest))
        loud = loud_tensors(true.items(), manifest)
        sizes = {"vocabulary": 264, "context": 99, "dtype": "float32", "seconds": 1}
        return await prove(server, disguised, true, loud=loud, **sizes)

    def kind(name):
        return re.sub(r"\.\d+\.", ".", name)

    assert asyncio.run(proof(ignored=None)) < 1e-6
    for ignored in set(map(kind, true)):
        with pytest.raises(CodeScoutError, match="says that it loads new weights"):
            asyncio.run(proof(ignored))
