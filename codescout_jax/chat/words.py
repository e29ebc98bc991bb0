"""A tokenizer's own ids, several times as fast: each distinct word is encoded only once.

The byte-level tokenizers that we know split text by a pattern before they merge anything, and no
match of those patterns runs from an ASCII letter or digit into another kind of ASCII character. A
text can be cut at those places without changing an id. Any other tokenizer gets the text whole.
"""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from codescout_jax.chat.encoding import Encoder

Span = tuple[int, int]

_OTHER = r"\x00-/:-@\[-`{-\x7f"  # ASCII, but no letter or digit
_ASCII_WORD = re.compile(r"[^A-Za-z0-9]*+[A-Za-z0-9]*+")
_WORD = re.compile(rf"{_ASCII_WORD.pattern}(?:(?![{_OTHER}]){_ASCII_WORD.pattern})*")
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_END = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_ASCII_PATTERNS = {
    rf"{_START}[^\r\n\p{{L}}\p{{N}}]?{middle}{_END}": re.compile(
        rf"{_START}[^\r\nA-Za-z0-9]?[A-Za-z]+|[0-9]{{1,{digits}}}| ?[^\sA-Za-z0-9]+{_END}", re.ASCII
    )
    for middle, digits in (
        (r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+", 1),  # Qwen2 and Qwen3
        (r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+", 1),  # Qwen3.5
        (r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+", 3),  # Llama 3
    )
}
"""The tokenizers' patterns that we know, and what each comes to on ASCII text."""
_BYTE_LEVEL = {byte: 256 + number for number, byte in enumerate([*range(33), 127])}
"""How a byte-level vocabulary writes the ASCII characters that don't print."""
_ID_BYTES = 4
_MAX_WORDS = 2**18
_MAX_WORD_CHARS = 200


class WordEncoder:
    """Encodes texts, and finds the tokens that spans of their characters became."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._pattern = _ascii_pattern(encoder.tokenizer)
        self._model = encoder.tokenizer.model
        self._known = _Memory(self._word)
        self._merged = _Memory(self._merge)
        self._starts_in = lru_cache(maxsize=1024)(self._token_starts)

    @property
    def cuts_words(self) -> bool:
        """False if each text goes to the tokenizer whole."""
        return self._pattern is not None

    def encode(
        self, texts: Sequence[tuple[str, Sequence[Span]]]
    ) -> Iterator[tuple[NDArray[np.int32], list[Span]]]:
        """Each text's ids, and its spans in tokens. A token that reaches into a span is in it.

        What the texts share between two control tokens is encoded once.
        """
        seen: dict[str, bytes] = {}
        for text, spans in texts:
            yield self._by_word(text, spans, seen) if self.cuts_words else self._whole(text, spans)

    def _whole(self, text: str, spans: Sequence[Span]) -> tuple[NDArray[np.int32], list[Span]]:
        ids, found = self._encoder.encode_with_offsets(text)
        starts = found.tolist()
        return ids, [(_first(starts, begin), bisect_left(starts, end)) for begin, end in spans]

    def _by_word(
        self, text: str, spans: Sequence[Span], seen: dict[str, bytes]
    ) -> tuple[NDArray[np.int32], list[Span]]:
        pieces = self._encoder.split(text)
        for number, piece in enumerate(pieces):
            if piece not in seen:
                seen[piece] = self._control(piece) if number % 2 else self._plain(piece)
        encoded = [seen[piece] for piece in pieces]
        ids = np.frombuffer(bytearray().join(encoded), np.int32)
        piece_starts = [0, *accumulate(map(len, pieces))]
        bytes_before = [0, *accumulate(map(len, encoded))]

        def token_at(place: int, choose: Callable[[list[int], int], int]) -> int:
            if place == len(text):
                return len(ids)
            number = bisect_right(piece_starts, place) - 1
            before = bytes_before[number] // _ID_BYTES
            inside = place - piece_starts[number]
            if number % 2:
                return before + choose([0], inside)
            return before + self._token_in(pieces[number], inside, choose)

        return ids, [(token_at(begin, _first), token_at(end, bisect_left)) for begin, end in spans]

    def _token_in(self, piece: str, place: int, choose: Callable[[list[int], int], int]) -> int:
        before = 0
        for word in _WORD.finditer(piece):
            if place < word.end():
                return before + choose(self._starts_in(word[0]), place - word.start())
            before += len(self._known[word[0]]) // _ID_BYTES
        raise ValueError(f"{place} is past the end of its piece.")

    def _plain(self, piece: str) -> bytes:
        pattern = _ASCII_WORD if piece.isascii() else _WORD
        return b"".join(map(self._known.__getitem__, pattern.findall(piece)))

    def _word(self, word: str) -> bytes:
        if self._pattern and word.isascii():
            return b"".join(map(self._merged.__getitem__, self._pattern.findall(word)))
        return array("i", self._encoder.encode_plain(word).ids).tobytes()

    def _merge(self, match: str) -> bytes:
        tokens = self._model.tokenize(match.translate(_BYTE_LEVEL))
        return array("i", [token.id for token in tokens]).tobytes()

    def _control(self, token: str) -> bytes:
        return array("i", [self._encoder.token_id(token)]).tobytes()

    def _token_starts(self, word: str) -> list[int]:
        return [start for start, _ in self._encoder.encode_plain(word).offsets]


class _Memory(dict[str, bytes]):
    """The ids of the words seen so far. A plain dict, since the look-up is most of the work."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = self._encode(word)
        if len(self) >= _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_CHARS:
            self[word] = ids
        return ids


def _first(starts: list[int], place: int) -> int:
    """The token that holds a character. If several spell it, the first."""
    holder = max(bisect_right(starts, place) - 1, 0)
    return bisect_left(starts, starts[holder])


def _ascii_pattern(tokenizer: Tokenizer) -> re.Pattern[str] | None:
    """None unless every stage of the tokenizer is one for which the cuts are known to be safe."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(own.lstrip or own.rstrip or own.single_word or own.normalized for own in added):
        return None
    if getattr(tokenizer.model, "dropout", None) or tokenizer.pre_tokenizer is None:
        return None
    if tokenizer.normalizer and json.loads(tokenizer.normalizer.__getstate__()) != {"type": "NFC"}:
        return None
    after = tokenizer.post_processor
    if after and b'"trim_offsets":true' in after.__getstate__():
        return None
    match json.loads(tokenizer.pre_tokenizer.__getstate__()).get("pretokenizers"):
        case [
            {"type": "Split", "pattern": {"Regex": found}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return _ASCII_PATTERNS.get(found)
    return None
