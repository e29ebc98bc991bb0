"""The encoder that works word by word, against the tokenizer's own encoding of the whole text."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

from codescout_jax.chat.encoding import Encoder
from codescout_jax.chat.words import WordEncoder
from tests.chat.helpers import qwen_tokenizer

START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
END = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN3 = START + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + END
QWEN3_5 = START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + END
LLAMA3 = START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + END
ATOMS = [
    *map(chr, range(128)),
    *["def", "it", "'s", "'LL", "'re", "12345", " ", "    ", "\n", "\n\n", "\r\n", "):", "e"] * 6,
    *[
        "é",
        "\u0301",
        "\u0338",
        "中文",
        "ſ",
        "'ſ",
        "\u212a",
        "²",
        "\xa0",
        "\x85",
        "🧑‍🚀",
        "\u1100\u1161",
    ],
    *["<|im_end|>", "<think>", "</think>", "<|im_", "end|>"] * 2,
]


def texts(count):
    draw = random.Random(0)
    return ["".join(draw.choices(ATOMS, k=draw.randint(1, 40))) for _ in range(count)]


def trained(pattern):
    """Its merges run across every cut that the pattern allows, so a wrong cut changes ids."""
    tokenizer = Tokenizer(BPE())
    tokenizer.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts(300), trainer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


def check(tokenizer, count):
    words = WordEncoder(Encoder(tokenizer))
    draw = random.Random(1)
    for text in texts(count):
        begin, end = sorted(draw.sample(range(len(text) + 1), 2))
        [(ids, [span])] = words.encode([(text, [(begin, end)])])
        whole = tokenizer.encode(text, add_special_tokens=False)
        assert ids.tolist() == whole.ids, repr(text)
        starts = [start for start, _ in whole.offsets]
        holder = max((start for start in starts if start <= begin), default=starts[0])
        assert span == (starts.index(holder), sum(start < end for start in starts)), repr(text)
    return words


def test_the_real_tokenizer(shared_data):
    assert check(qwen_tokenizer(shared_data, "Qwen3-4B").backend_tokenizer, 1000).cuts_words


@pytest.mark.parametrize("pattern", [QWEN3, QWEN3_5, LLAMA3])
def test_each_known_pattern(pattern):
    assert check(trained(pattern), 500).cuts_words


def strips_space(tokenizer):
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"][0]["rstrip"] = True
    return Tokenizer.from_str(json.dumps(definition))


def with_stage(name, stage):
    def change(tokenizer):
        setattr(tokenizer, name, stage)
        return tokenizer

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda _: trained(r"\S+|\s+"),
        strips_space,
        with_stage("normalizer", normalizers.Prepend("_")),
        with_stage("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        with_stage("post_processor", processors.ByteLevel(trim_offsets=True)),
    ],
)
def test_any_other_tokenizer_gets_the_text_whole(change):
    assert not check(change(trained(QWEN3)), 50).cuts_words


def test_a_shielded_control_token_is_spelled_out():
    tokenizer = trained(QWEN3)
    encoder = Encoder(tokenizer)
    words = WordEncoder(encoder)
    spelling = Tokenizer.from_str(tokenizer.to_str())
    spelling.encode_special_tokens = True
    for text in texts(300):
        [(ids, _)] = words.encode([(encoder.shield(text), [])])
        assert ids.tolist() == spelling.encode(text).ids
