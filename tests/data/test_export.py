"""Exports, read back by transformers, PEFT and SGLang."""

import asyncio
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
from filelock import FileLock
from safetensors import safe_open

from codescout_jax import files
from codescout_jax.config.load import load_config
from codescout_jax.engines.sglang.process import Launch
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.models.save import hf_tensors, write_weights
from codescout_jax.models.source import ModelSource
from codescout_jax.runs.agent_settings import read_agent_settings
from codescout_jax.runs.exporter import Exporter
from tests.data.helpers import from_pretrained, with_random_adapters
from tests.engines.sglang.helpers import expected_logprobs, make_engine, request, sglang_python
from tests.models.helpers import load, mesh_of, our_logits, reference_logits, save_reference

TOKENS = np.arange(3, 259, 4)
# Neither is a default, so a reader that misses either gives other logits.
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
YARN = {"factor": 4.0, "original_context": 64}
KINDS = {
    "tied": ("qwen3", {"tie_word_embeddings": True}, {}),
    "untied_yarn": ("qwen3", {"tie_word_embeddings": False}, {"yarn": YARN}),
    "experts": ("qwen3_moe", {}, {}),
}


def exporter(path, *overrides):
    config = load_config("smoke", [f"model.path={path}", *overrides])
    return Exporter(config.export, ModelSource.open(config.model), config.agent_settings())


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each kind: the base model as transformers 5 saved it, the export, and our logits.

    The logits are those of weights rounded to bf16.
    """
    made = {}
    for kind, (family, options, settings) in KINDS.items():
        base, out = (tmp_path_factory.mktemp(name) for name in ("base", "export"))
        save_reference(base, family, **THETA, **options)
        model = load(base, mesh_of(fsdp=2, tensor=2), **settings)
        exporter(
            base, *(f"model.{key}={json.dumps(value)}" for key, value in settings.items())
        ).write(model, 7, out)
        plain = load(base, **settings)
        rounded = {
            name: weight.astype(jnp.bfloat16).astype(jnp.float32)
            for name, weight in plain.weights().items()
        }
        made[kind] = base, out, our_logits(plain.with_weights(rounded), TOKENS)
    return made


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_5_loads_an_export(exports, kind):
    base, out, logits = exports[kind]
    np.testing.assert_allclose(reference_logits(from_pretrained(out), TOKENS), logits, atol=1e-4)
    copied = {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert {path.name for path in out.iterdir()} == copied | {
        "config.json",
        "model.safetensors",
        "codescout.yaml",
    }
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in copied)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    with safe_open(out / "model.safetensors", "numpy") as file:
        names = file.keys()
        assert {file.get_slice(name).get_dtype() for name in names} == {"BF16"}
        assert ("lm_head.weight" in names) == (kind != "tied")


def test_shards_load_as_one_file_does(exports, tmp_path):
    _, out, logits = exports["tied"]
    write_weights(hf_tensors(load(out), "bfloat16"), tmp_path, shard_bytes=20_000)
    (tmp_path / "config.json").write_bytes((out / "config.json").read_bytes())
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    np.testing.assert_allclose(
        reference_logits(from_pretrained(tmp_path), TOKENS), logits, atol=1e-4
    )


def test_an_export_tells_how_its_agent_was_trained(exports, tmp_path):
    settings = read_agent_settings(exports["tied"][1])
    assert (settings["env"]["prompts"], settings["rollout"]["max_turns"]) == ("brief", 3)
    assert settings.keys() == {"env", "model", "rollout", "sandbox"}
    (tmp_path / "codescout.yaml").write_text("provenance: {format: 2}")
    with pytest.raises(CodeScoutError, match="format 2. Upgrade"):
        read_agent_settings(tmp_path)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, can_swap):
    def contents():
        return sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))

    if not can_swap:
        monkeypatch.setattr(files, "_exchange", lambda *paths: False)
    with files.replacing_folder(tmp_path / "out") as draft:
        (draft / "first").touch()
    with pytest.raises(OSError, match="full"), files.replacing_folder(tmp_path / "out") as draft:
        (draft / "half").touch()
        raise OSError("The disk is full.")
    assert contents() == ["out", "out/first"]
    draft.mkdir()
    (draft / "left by a kill").touch()
    with files.replacing_folder(tmp_path / "out") as draft:
        (draft / "second").touch()
    assert contents() == ["out", "out/second"]


def test_an_export_never_deletes_what_it_did_not_write(exports, tmp_path):
    base, out, _ = exports["tied"]
    model, own = load(base), exporter(base)
    own.write(model, 1, tmp_path)
    own.write(model, 2, tmp_path)
    (tmp_path / "README.md").write_text("Mine.")
    for writer, folder, cause in (
        (own, tmp_path, "holds README.md"),
        (own, tmp_path / "README.md", "is a file"),
        (own, exports["experts"][0], "holds config.json"),
        (exporter(out), out, "the model that this run started from"),
    ):
        with pytest.raises(CodeScoutError, match=cause):
            writer.write(model, 3, folder)
    assert (tmp_path / "README.md").read_text() == "Mine."
    assert "step: 2" in (tmp_path / "codescout.yaml").read_text()


UNDER_4 = """
import sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.57."), transformers.__version__
tokens = torch.tensor(numpy.load(sys.argv[1]))[None]
for number, folder in enumerate(sys.argv[2:]):
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("<|im_end|>") == [258]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    numpy.save(f"{number}.npy", model(tokens).logits[0].detach())
"""


def transformers_4():
    """Installed once, beside the environment, with the older releases of two packages it needs."""
    folder = (
        platformdirs.user_cache_path("codescout-jax", ensure_exists=True)
        / f"transformers-4.57-{sys.version[:4]}"
    )
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            uv = [sys.executable, "-m", "uv"] if importlib.util.find_spec("uv") else ["uv"]
            packages = [
                "transformers==4.57.*",
                "tokenizers==0.22.*",
                "huggingface-hub<1",
                "requests",
            ]
            options = ["--quiet", "--python", sys.executable, "--target", f"{folder}.draft"]
            subprocess.run([*uv, "pip", "install", *options, *packages], check=True)
            Path(f"{folder}.draft").rename(folder)
    return folder


@pytest.mark.integration
def test_transformers_4_57_gives_the_same_logits(exports, tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    folders = [*(out for _, out, _ in exports.values()), exports["tied"][0]]
    environment = os.environ | {
        "PYTHONPATH": str(transformers_4()),
        "HF_HUB_OFFLINE": "1",
        "USE_FLAX": "0",
    }
    subprocess.run(
        [sys.executable, "-c", UNDER_4, "tokens.npy", *folders],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    for number, (_, _, logits) in enumerate(exports.values()):
        np.testing.assert_allclose(np.load(tmp_path / f"{number}.npy"), logits, atol=1e-4)
    # The fault that this guards against: 4.57 misreads the RoPE of the folder that 5 wrote.
    assert np.abs(np.load(tmp_path / "3.npy") - exports["tied"][2]).max() > 0.5


@pytest.mark.integration
def test_transformers_4_57_finds_no_fault_in_an_exports_tokenizer(shared_data, tmp_path):
    """It looks only at vocabularies as large as Qwen3's."""
    base = shutil.copytree(tiny.cached_folder(), tmp_path / "base")
    for name in ("tokenizer.json", "Qwen3-4B/tokenizer_config.json"):
        shutil.copyfile(shared_data / "models" / name, base / Path(name).name)
    exporter(base).write(load(base), 1, tmp_path / "out")
    script = "import transformers\nfor name in ('base', 'out'):\n"
    script += "    transformers.PreTrainedTokenizerFast.from_pretrained(name)"
    environment = os.environ | {"PYTHONPATH": str(transformers_4()), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    # The base names no version, and draws the false warning.
    assert re.findall(rb"from '(\w+)' with an incorrect regex", done.stderr) == [b"base"]


@pytest.mark.integration
def test_sglang_serves_an_export_and_then_takes_adapters(tmp_path, monkeypatch):
    out, settings = tmp_path / "export", {"lora": {"rank": 4, "alpha": 8}}
    trained = with_random_adapters(load("tiny-random", yarn=YARN, **settings))
    exporter("tiny-random", f"model.yarn={YARN}", f"model.lora={settings['lora']}").write(
        trained, 1, out
    )
    command = Launch.command

    def as_a_user_would(launch, folder, port):
        """Serve the folder as it is, with its own config and tokenizer."""
        return [part for part in command(launch, out, port) if part != "--skip-tokenizer-init"]

    monkeypatch.setattr(Launch, "command", as_a_user_would)
    engine = make_engine(
        tmp_path, model={"path": str(out), **settings}, servers=1, python=sglang_python()
    )
    adapted, asked = with_random_adapters(load(out, **settings), seed=1), request(range(100))
    question = {
        "model": "default",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 4,
    }

    async def scenario():
        try:
            await engine.start()
            client = engine.servers[0].client
            async with aiohttp.request(
                "POST", f"{client.url}/v1/chat/completions", json=question
            ) as response:
                answer = await response.json()
            scores = await client.score(TOKENS.tolist(), 300)
            await engine.update_weights(adapted, 0)
            return answer, scores, await engine.generate(asked)
        finally:
            await engine.close()

    answer, scores, generation = asyncio.run(scenario())
    assert answer["usage"]["prompt_tokens"] == 21  # ChatML, a byte a token
    # The second model is not rounded to bf16.
    for model, tolerance in ((load(out), 1e-4), (trained, 0.02)):
        logprobs = jax.nn.log_softmax(our_logits(model, TOKENS))
        expected = logprobs[np.arange(len(TOKENS) - 1), TOKENS[1:]]
        np.testing.assert_allclose(scores, expected, atol=tolerance)
    np.testing.assert_allclose(
        generation.logprobs, expected_logprobs([adapted], asked, generation), atol=1e-4
    )
    unadapted = expected_logprobs([load(out)], asked, generation)
    assert np.abs(generation.logprobs - unadapted).max() > 0.05
