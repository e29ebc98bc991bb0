import functools
import json
import shutil
import tempfile
from pathlib import Path

from codescout_jax.chat.model_files import load_tokenizer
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


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def xml_call(name, /, **values):
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in values.items():
        lines += [f"<parameter={key}>", str(value), "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def stock_template(shared_data, name):
    """A model's chat template, or a file in the folder of templates."""
    if name.endswith(".jinja"):
        return (shared_data / "models" / "templates" / name).read_text()
    settings = (shared_data / "models" / name / "tokenizer_config.json").read_text()
    return json.loads(settings)["chat_template"]


def byte_chat(template, special=(), **template_args):
    """A template over the byte tokenizer, which is quick to load."""
    tokenizer = load_tokenizer(tiny.cached_folder())
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return Chat(tokenizer, template_args)
