"""llama.cpp's server on the same work as ours, with float32 weights, keys and values."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import httpx
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tenacity import Retrying, stop_after_delay, wait_fixed

from benchmarks import workloads

INSTALLED = Path(__file__).parents[1] / ".venv-llama"
SERVER = INSTALLED / "bin/llama-server"


def write_gguf(model: str, path: str) -> dict[str, Any]:
    """Convert a Llama. conda-forge's package does not hold llama.cpp's own converter."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = json.loads((folder / "vocab.json").read_text())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its RoPE pairs neighbouring channels, where transformers pairs a head's two halves.
            halves = weight.reshape(-1, 2, half_head, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {}


@contextmanager
def _server(path: str, streams: int, flash: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {
        "--model": path,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": streams,
        "--ctx-size": streams * 512,
        "--threads": len(os.sched_getaffinity(0)),
        "--cache-type-k": "f32",
        "--cache-type-v": "f32",
        "--flash-attn": flash,
    }
    arguments = [str(word) for pair in options.items() for word in pair]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    with subprocess.Popen([SERVER, "--offline", *arguments]) as process, client:
        try:
            until_ready = Retrying(stop=stop_after_delay(60), wait=wait_fixed(0.2), reraise=True)
            until_ready(lambda: client.get("/health").raise_for_status())
            yield client
        finally:
            process.kill()


def decode(path: str, flash: str) -> dict[str, Any]:
    """Time greedy decoding of all the streams at once, after their prompts are in the cache."""
    prompts = workloads.decode_prompts()
    with _server(path, len(prompts), flash) as client:

        def complete(tokens: int) -> list[dict[str, Any]]:
            body = {
                "prompt": prompts,
                "n_predict": tokens,
                "samplers": ["top_k"],  # Its quickest way to the likeliest token.
                "top_k": 1,
                "ignore_eos": True,
                "return_tokens": True,
            }
            replies = client.post("/completion", json=body).raise_for_status().json()
            return sorted(replies, key=lambda reply: reply["index"])

        complete(1)
        seconds = []
        for _ in range(workloads.REPEATS):
            start = time.perf_counter()
            replies = complete(workloads.DECODED)
            seconds.append(time.perf_counter() - start)
            if any(reply["timings"]["prompt_n"] > 1 for reply in replies):
                raise RuntimeError("The server read a prompt again, so this is not decoding alone.")
    tokens = [reply["tokens"] for reply in replies]
    # This build calls itself version 1, so the package is asked.
    (package,) = (INSTALLED / "conda-meta").glob("llama.cpp-*.json")
    version = json.loads(package.read_text())["version"]
    return {"seconds": min(seconds), "check": tokens, "version": version}


if __name__ == "__main__":
    workloads.serve({"write_gguf": write_gguf, "decode": decode})
