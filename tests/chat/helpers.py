import functools
import shutil
import tempfile
from pathlib import Path

from codescout_jax.chat.template import Chat
from codescout_jax.models import tiny

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "terminal",
            "description": "Run a command.",
            "parameters": {
                "type": "object",
                "properties": {
                    "command": {"type": "string"},
                    "lines": {"type": "array"},
                    "n": {"type": "integer"},
                },
            },
        },
    }
]
QWEN_MODELS = [f"Qwen3-{size}" for size in ("0.6B", "1.7B", "4B", "14B", "32B")]
QWEN_MODELS += ["Qwen3-4B-Instruct-2507", "Qwen3-Coder-30B-A3B-Instruct"]


def qwen_tokenizer(shared_data, model):
    return _tokenizer(
        shared_data, (shared_data / "models" / model / "tokenizer_config.json").read_text()
    )


@functools.cache  # several models have the very same file
def _tokenizer(shared_data, settings):
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer_config.json").write_text(settings)
        shutil.copy(shared_data / "models" / "tokenizer.json", folder)
        return AutoTokenizer.from_pretrained(folder)


@functools.cache
def tiny_chat():
    return Chat.load(tiny.cached_folder())
