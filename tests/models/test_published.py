"""Qwen3.5 as it is published: under a prefix, with a vision tower, MTP and fused experts."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from codescout_jax.config.model import ModelSettings
from codescout_jax.config.saving import ExportSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.exporter import Exporter
from tests.engines.sglang.helpers import changed
from tests.models.helpers import (
    FAMILIES,
    SHAPE,
    load,
    mesh_of,
    our_logits,
    reference_logits,
    save_reference,
    unsettle,
)
from tests.models.test_decoder import TOKENS, edit_config

TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "patch_size": 2}
ALL_TARGETS = ["q_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"]


def save_published(folder, family, **options):
    torch.manual_seed(0)
    text = SHAPE | FAMILIES[f"{family}_text"] | {"initializer_range": 0.1} | options
    tower = TOWER | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    unsettle(model)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {name: weight.numpy() for name, weight in model.state_dict().items()}
    tensors["mtp.fc.weight"] = np.arange(6, dtype=np.float16).reshape(2, 3)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny.cached_folder() / name, folder)
    return model, tensors


def export(model, base, folder, lora=None, **settings):
    source = ModelSource.open(ModelSettings(path=str(base), lora=lora))
    Exporter(ExportSettings(**{"dtype": "float32"} | settings), source, {}).write(model, 1, folder)


def assert_same_logits(model, reference):
    expected = reference_logits(reference, TOKENS)
    np.testing.assert_allclose(our_logits(model, TOKENS), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_published_folder_loads_and_its_export_has_the_same_form(tmp_path, family):
    base, out = tmp_path / "base", tmp_path / "out"
    reference, stored = save_published(base, family)
    assert any("experts.gate_up_proj" in name for name in stored) == ("moe" in family)
    model = load(base)
    assert_same_logits(model, reference)
    for name, weight in load(base, mesh_of(fsdp=4, tensor=2)).weights().items():
        np.testing.assert_array_equal(weight, model.weights()[name])

    trained = changed(model, 0)
    export(trained, base, out)
    for auto in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        assert_same_logits(trained, auto.from_pretrained(out))

    export(trained, base, out, dtype="bfloat16")
    exported = load_file(out / "model.safetensors")
    assert exported.keys() == stored.keys()
    for name, tensor in exported.items():
        if name.startswith(("model.visual.", "mtp.")):
            assert (tensor.dtype, tensor.tobytes()) == (stored[name].dtype, stored[name].tobytes())
        else:
            assert tensor.dtype.name == ("float32" if name.endswith("A_log") else "bfloat16")
    assert (out / "preprocessor_config.json").exists()
    assert load(out).config == model.config


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe_text"])
def test_a_text_only_save_loads_and_so_does_its_export(tmp_path, family):
    reference = save_reference(tmp_path / "base", family, initializer_range=0.1)
    model = load(tmp_path / "base")
    assert_same_logits(model, reference)
    trained = changed(model, 0)
    export(trained, tmp_path / "base", tmp_path / "out")
    assert_same_logits(trained, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_adapters_of_delta_nets_load_in_peft_and_merge(tmp_path, caplog):
    import peft

    base = tmp_path / "base"
    reference = save_reference(base, "qwen3_5_text", initializer_range=0.1)
    lora = {"rank": 4, "targets": ALL_TARGETS}
    model = load(base, lora=lora)
    adapters = {name: own for name, own in changed(model, 0).weights().items() if "lora" in name}
    trained = model.with_weights(model.weights() | adapters)
    export(trained, base, tmp_path / "adapter", lora, adapter=True)
    export(trained, base, tmp_path / "merged", lora)
    assert_same_logits(trained, peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"))
    assert_same_logits(trained, type(reference).from_pretrained(tmp_path / "merged"))

    assert "get no adapters" not in caplog.text
    load(base, lora={})
    assert "4 recurrent layers get no adapters" in caplog.text
    with pytest.raises(CodeScoutError, match="no recurrent layers. Remove in_proj_qkv, in_proj_z"):
        load("tiny-random", lora=lora)


def test_yarn_keeps_the_share_of_channels_that_turn(tmp_path):
    save_published(tmp_path, "qwen3_5")
    settings = ModelSettings(path=str(tmp_path), yarn={"factor": 4, "original_context": 512})
    source = ModelSource.open(settings)
    (tmp_path / "config.json").write_text(json.dumps(source.hf_config("float32")))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert reference.config.rope_parameters["factor"] == 4
    assert (source.config.rope.share, source.config.context) == (0.25, 2048)
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention", "linear_attention"] * 2}, "must repeat one block"),
        ({"layer_types": ["linear_attention"] * 4}, "must repeat one block"),
        ({"linear_num_value_heads": 3}, "must divide"),
        ({"linear_key_head_dim": "16"}, "not a whole number"),
        ({"remove": ["linear_conv_kernel_dim"]}, "lacks 'linear_conv_kernel_dim'"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_hybrid_that_we_would_compute_wrongly_is_refused(tmp_path, changes, message):
    shutil.copytree(tiny.cached_folder(tiny.HYBRID), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, **changes)
    with pytest.raises(CodeScoutError, match=message):
        load(tmp_path)
