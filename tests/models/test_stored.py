"""Model folders: odd ones load as in transformers, and damaged ones are named."""

import json
import random
import re
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from codescout_jax.chat.template import Chat
from codescout_jax.config.model import ModelSettings
from codescout_jax.engines.sglang.process import _link_model
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.models.hf_folder import write_model
from codescout_jax.models.names import hf_names
from codescout_jax.models.source import ModelSource
from codescout_jax.models.stored import INDEX
from tests.engines.sglang.helpers import make_engine
from tests.models.helpers import load, save_reference

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAST = "model-00002-of-00002.safetensors"
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPES = [
    {},
    {"rope_theta": 500},
    {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **YARN}},
    {"rope_theta": 500.0, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    {"rope_theta": 9.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    {"rope_scaling": None, "rope_parameters": {"rope_type": "yarn", "beta_fast": 4, **YARN}},
    {"rope_scaling": {"rope_type": "yarn", **YARN}, "rope_parameters": {"rope_theta": 500.0}},
]


def save(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})


def save_shards(tensors, folder, count, stem="model"):
    names = sorted(tensors)
    places = {}
    for number in range(count):
        file = f"{stem}-{number + 1:05}-of-{count:05}.safetensors"
        save({name: tensors[name] for name in names[number::count]}, folder / file)
        places |= dict.fromkeys(names[number::count], file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def write_odd_folder(folder, rng):
    """A folder with the leftovers and spellings that real ones have."""
    tied = rng.random() < 0.6
    family = rng.choice(["qwen3", "llama"])
    save_reference(folder, family, tie_word_embeddings=tied, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= rng.choice(ROPES) | {"eos_token_id": rng.choice([None, 257, [257, 5]])}
    (folder / "generation_config.json").unlink()
    if rng.random() < 0.6:
        stops = {"eos_token_id": rng.choice([None, 256, [258, 256, 7]])}
        (folder / "generation_config.json").write_text(json.dumps(stops))

    dtype = rng.choice([np.float32, np.float16, ml_dtypes.bfloat16])
    single = folder / "model.safetensors"
    tensors = {name: tensor.astype(dtype) for name, tensor in load_file(single).items()}
    single.unlink()
    spelling = rng.choice(["usual", "both", "head alone", "no prefix"]) if tied else "usual"
    if spelling == "both":
        tensors[HEAD] = tensors[EMBEDDINGS].copy()
    elif spelling == "head alone":
        tensors[HEAD] = tensors.pop(EMBEDDINGS)
    elif spelling == "no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    stale = {name: -tensor for name, tensor in tensors.items()}

    layout = rng.choice(["single", "shards", "repeated", "named"])
    if rng.random() < 0.7:
        save_shards(stale, folder, 4)
    if layout == "single":
        save(tensors, single)
    elif layout == "named":
        save(stale, single)
        save(tensors, folder / "own.safetensors")
        config["transformers_weights"] = "own.safetensors"
    else:
        save_shards(tensors, folder, 2, "model" if layout == "repeated" else "weights")
    if layout == "repeated":
        norms = {name: tensor for name, tensor in stale.items() if "norm" in name}
        save(load_file(folder / LAST) | norms, folder / LAST)
    save(stale, folder / rng.choice(["model_old.safetensors", "consolidated.safetensors"]))
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("seed", range(40))
def test_an_odd_folder_loads_as_in_transformers(tmp_path, seed):
    write_odd_folder(tmp_path, random.Random(seed))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = load(tmp_path)

    ours = {HEAD: np.asarray(model.head)}
    for name, parameter in model.parameters().items():
        stack = np.asarray(parameter.get_value())
        ours |= {hf_name: stack[index] for index, hf_name in hf_names(model.config, name).items()}
    theirs = reference.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor.numpy(), err_msg=name)

    rope = model.config.rope
    rotary = reference.model.rotary_emb
    np.testing.assert_allclose(rope.frequencies(model.config.head_dim), rotary.inv_freq, rtol=1e-5)
    assert rope.amplitude == pytest.approx(rotary.attention_scaling)

    chat = Chat.load(tmp_path)
    stops = np.ravel(reference.generation_config.eos_token_id or [])
    assert set(chat.stop_ids) == {chat.end_id, *stops}


@pytest.fixture
def folder(tmp_path):
    """The tiny model, which is tied, in two shards."""
    folder = shutil.copytree(tiny.cached_folder(), tmp_path / "model")
    save_shards(load_file(folder / "model.safetensors"), folder, 2)
    (folder / "model.safetensors").unlink()
    return folder


def test_a_file_that_is_not_loaded_is_named(folder, caplog):
    shutil.copy(folder / LAST, folder / "model-00003-of-00003.safetensors")
    load(folder)
    assert "Not loaded from its folder: model-00003-of-00003.safetensors." in caplog.text


def test_a_head_that_the_config_would_hide_is_refused_and_the_cure_works(folder):
    head = load_file(tiny.cached_folder() / "model.safetensors")[EMBEDDINGS]
    head[-1, -1] += 1
    save(load_file(folder / LAST) | {HEAD: head}, folder / LAST)
    with pytest.raises(CodeScoutError, match=f"{LAST} holds an lm_head.*tie_word_embeddings to f"):
        load(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    edit_config(folder, tie_word_embeddings=False)
    np.testing.assert_array_equal(load(folder).head, reference.lm_head.weight.detach())


def change_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def change_tensors(change):
    return lambda path: save({name: change(one) for name, one in load_file(path).items()}, path)


DAMAGE = {
    "cut": (LAST, change_bytes(lambda data: data[:-9])),
    "empty": (LAST, change_bytes(lambda data: b"")),
    "zeroed": (LAST, change_bytes(lambda data: bytes(len(data)))),
    "zeros after the header": (LAST, change_tensors(np.zeros_like)),
    "not a number": (LAST, change_bytes(lambda data: data[:-4] + b"\xff" * 4)),
    "quantized": (LAST, change_tensors(lambda tensor: tensor.astype(np.int8))),
    "an LFS pointer": (LAST, lambda path: path.write_text("version 1\noid sha256:0\nsize 9\n")),
    "missing": (LAST, lambda path: path.unlink()),
    "another shard": (LAST, lambda path: save({"other": np.ones(1)}, path)),
    "no index": (INDEX, lambda path: path.unlink()),
    "cut index": (INDEX, change_bytes(lambda data: data[:99])),
    "index of no map": (INDEX, lambda path: path.write_text("[]")),
    "index of no files": (INDEX, lambda path: path.write_text('{"weight_map": {"a": 1}}')),
    "index that leaves": (INDEX, lambda path: path.write_text('{"weight_map": {"a": "../b"}}')),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_named_with_its_cure(folder, kind):
    name, damage = DAMAGE[kind]
    damage(folder / name)
    message = f"{re.escape(str(folder / name))} .*(Download or export it again|Use a checkpoint)"
    with pytest.raises(CodeScoutError, match=message):
        load(folder)


def test_a_zero_projection_may_be_by_design(folder, caplog):
    tensors = load_file(folder / LAST)
    name = next(name for name in tensors if "proj" in name)
    save(tensors | {name: np.zeros_like(tensors[name])}, folder / LAST)
    load(folder)
    assert f"all zeros, such as {name} in {folder / LAST}" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": "64"},
        {"num_attention_heads": 0},
        {"vocab_size": None},
        {"tie_word_embeddings": "false"},
        {"rms_norm_eps": "1e-6"},
        {"rope_theta": "big"},
        {"rope_scaling": "yarn"},
        {"rope_scaling": {"type": "yarn"}},
        {"rope_scaling": {"type": "yarn", **YARN}, "original_max_position_embeddings": 32},
        {"transformers_weights": "absent.safetensors"},
    ],
    ids=str,
)
def test_a_bad_config_is_named(folder, changes):
    edit_config(folder, **changes)
    with pytest.raises(CodeScoutError, match="config.json"):
        load(folder)


def test_a_config_that_is_no_object_is_named(folder):
    (folder / "config.json").write_text("[]")
    with pytest.raises(CodeScoutError, match="config.json.*no JSON object"):
        load(folder)


def test_sglang_is_given_only_checked_files(folder, tmp_path):
    def engine():
        model = {"path": str(folder)}
        return make_engine(tmp_path, training=False, model=model, python=sys.executable)

    save({EMBEDDINGS: np.ones(1)}, folder / "model_old.safetensors")
    linked = _link_model(engine()._shared.launch, tmp_path / "linked")
    assert {path.resolve() for path in linked.glob("*.safetensors*")} == {*folder.glob("model-*")}

    tensors = load_file(tiny.cached_folder() / "model.safetensors")
    tensors[HEAD] = tensors.pop(EMBEDDINGS)
    save_shards(tensors, folder, 2)
    with pytest.raises(CodeScoutError, match="SGLang may miss it"):
        engine()
    (folder / LAST).unlink()
    with pytest.raises(CodeScoutError, match=f"{LAST} is missing"):
        engine()


@pytest.mark.parametrize(("base", "written"), [("5.3.0", "5.3.0"), (None, "4.51.0")])
def test_an_export_has_a_version_and_names_no_file_of_its_base(folder, tmp_path, base, written):
    edit_config(folder, transformers_version=base, transformers_weights=INDEX)
    tensors = load_file(tiny.cached_folder() / "model.safetensors")
    source = ModelSource.open(ModelSettings(path=str(folder)))
    write_model(tmp_path, source, tensors.items(), "float32")
    assert json.loads((tmp_path / "config.json").read_text())["transformers_version"] == written
    np.testing.assert_array_equal(load(tmp_path).head, tensors[EMBEDDINGS])
