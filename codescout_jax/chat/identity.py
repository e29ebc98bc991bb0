"""A digest of all that decides which ids a `Chat` gives to a conversation."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from codescout_jax.chat.template import Chat

_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def chat_digest(chat: Chat) -> bytes:
    """Of the tokenizer, the template and its arguments, and the code that applies them."""
    tokenizer = chat._tokenizer
    facts = [
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        chat._template_args,
        chat.render([{"role": "user", "content": "?"}]),  # Some templates print the date.
        [version(name) for name in _LIBRARIES],
    ]
    digest = hashlib.sha256(ascii(facts).encode())
    digest.update(chat.encoder.tokenizer.to_str().encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()
