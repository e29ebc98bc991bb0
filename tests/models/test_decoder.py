import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from codescout_jax.config.model import MeshSettings, ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.save import hf_shapes, hf_tensors, write_weights
from codescout_jax.models.sharding import make_mesh
from codescout_jax.models.source import ModelSource
from tests.models.helpers import load, mesh_of, our_logits, reference_logits, save_reference

TOKENS = np.random.default_rng(0).integers(0, 264, 96)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3", {"tie_word_embeddings": False}),
        ("qwen3", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("qwen3_moe", {}),
        ("qwen2", {}),
        ("qwen3_5_text", {"tie_word_embeddings": True}),
        ("qwen3_5_text", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    ],
    ids=["tied", "untied", "yarn", "llama3", "experts", "qwen2", "hybrid", "hybrid-yarn"],
)
def test_logits_match_transformers_and_the_weights_round_trip(tmp_path, family, options):
    reference = save_reference(tmp_path, family, **options)
    model = load(tmp_path)
    np.testing.assert_allclose(
        our_logits(model, TOKENS), reference_logits(reference, TOKENS), atol=1e-4, rtol=0
    )

    stored, ours = load_file(tmp_path / "model.safetensors"), dict(hf_tensors(model, np.float32))
    assert ours.keys() == stored.keys() == hf_shapes(model.config).keys()
    assert all(np.array_equal(ours[name], stored[name]) for name in stored)


def test_smollm2_logits_match_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(
        "def add(a, b):\n    return a + b  # the sum\n"
    )
    # Ours is float32. In float32, transformers' own rounding would spend 7e-5 of the bound, more
    # or less by CPU.
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    np.testing.assert_allclose(
        our_logits(load(name), tokens), reference_logits(reference, tokens), atol=1e-4, rtol=0
    )


def test_the_yarn_setting_is_the_checkpoints_own_yarn(tmp_path):
    reference = save_reference(tmp_path / "yarn", rope_parameters=YARN)
    save_reference(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 1e3})
    expected = reference_logits(reference, TOKENS)
    stretched = load(tmp_path / "plain", yarn={"factor": 4, "original_context": 512})
    np.testing.assert_allclose(our_logits(stretched, TOKENS), expected, atol=1e-4, rtol=0)
    assert np.abs(our_logits(load(tmp_path / "plain"), TOKENS) - expected).max() > 0.1


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in remove} | changes)
    )


def test_both_config_spellings_give_the_same_model(tmp_path):
    save_reference(tmp_path, rope_parameters=YARN)
    new = ModelSource.open(ModelSettings(path=str(tmp_path))).config
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(tmp_path, remove=["rope_parameters"], rope_theta=1000, rope_scaling=scaling)
    assert ModelSource.open(ModelSettings(path=str(tmp_path))).config == new
    assert (new.rope.theta, new.rope.factor) == (1000, 4)


def test_real_configs_have_their_published_sizes(shared_data):
    billions = {
        "Qwen3-0.6B": 0.6,
        "Qwen3-4B": 4.0,
        "Qwen3-14B": 14.8,
        "Qwen3-Coder-30B-A3B-Instruct": 30.5,
        "Qwen3.5-4B-text": 4.2,
        "Qwen3.5-27B": 26.9,
        "Qwen3.5-35B-A3B": 34.7,
    }
    for name, size in billions.items():
        config = ModelSource.open(ModelSettings(path=str(shared_data / "models" / name))).config
        assert round(sum(np.prod(shape) for shape in hf_shapes(config).values()) / 1e9, 1) == size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]},
            "Gemma3ForCausalLM.*qwen2, qwen3, .*qwen3_5_moe, llama",
        ),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"num_hidden_layers": 3}, "lacks 11 tensors"),
        ({"num_hidden_layers": 1}, "no use for 11 tensors"),
        ({"intermediate_size": 64}, "wrong shape"),
    ],
)
def test_a_model_that_would_load_wrongly_is_refused(tmp_path, changes, message):
    save_reference(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CodeScoutError, match=message):
        load(tmp_path)


def test_a_missing_untied_head_is_an_error_not_a_tie(tmp_path):
    save_reference(tmp_path, tie_word_embeddings=False)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CodeScoutError, match="lm_head.weight"):
        load(tmp_path)


def test_sharded_files_load_into_shards(tmp_path):
    save_reference(tmp_path, "qwen3_moe")
    whole = load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    write_weights(hf_tensors(whole, np.float32), tmp_path, shard_bytes=40_000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2

    sharded = load(tmp_path, mesh_of(fsdp=4, tensor=2)).weights()
    for name, weight in whole.weights().items():
        np.testing.assert_array_equal(sharded[name], weight)
        if "proj" in name:
            assert sharded[name].addressable_shards[0].data.size == weight.size // 8


def test_a_mesh_that_does_not_fit_names_the_setting(tmp_path):
    with pytest.raises(CodeScoutError, match="needs 6 devices, but the trainer has 8"):
        make_mesh(MeshSettings(tensor=3))
    with pytest.raises(
        CodeScoutError, match="2 key-value heads can't be split 4 ways.*mesh.tensor"
    ):
        load("tiny-random", mesh_of(tensor=4))
