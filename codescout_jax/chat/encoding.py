"""Text to ids, such that what a tool printed can never become a control token.

Untrusted text is *shielded* before the template sees it: the first character of anything that
spells a control token is swapped for a lone surrogate, which no real text holds. Lengths don't
change, so offsets stay true. `encode` swaps it back and spells those characters out as ordinary
tokens.
"""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

_SURROGATES = re.compile("[\ud800-\udfff]")
_MATCHES_NOTHING = "(?!)"


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


class Encoder:
    """A tokenizer that tells the template's control tokens from text which only spells them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._plain = _without_added_tokens(tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: index for index, token in added.items()}
        self._added = re.compile(f"({_any_of(self._added_ids).pattern})")
        self.special = _any_of(token.content for token in added.values() if token.special)
        self._markup = _any_of(
            token.content for token in added.values() if token.special or token.content[0] == "<"
        )
        initials = sorted({content[0] for content in self._added_ids})
        self._shields = {initial: chr(0xD800 + index) for index, initial in enumerate(initials)}
        originals = {shield: initial for initial, shield in self._shields.items()}
        self._unshield = str.maketrans(originals)

    def shield(self, text: str, *, tags: bool = False) -> str:
        """Make special tokens, like `<|im_end|>`, plain text. With `tags`, `<tool_call>` too."""
        pattern = self._markup if tags else self.special
        if not text.isascii():
            text = _SURROGATES.sub("\ufffd", text)
        return pattern.sub(lambda match: self._shields[match[0][0]] + match[0][1:], text)

    def encode(self, text: str) -> NDArray[np.int32]:
        """The ids of `text`. A shielded control token is spelled out in ordinary tokens."""
        if _SURROGATES.search(text):
            return self.encode_with_offsets(text)[0]
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def encode_with_offsets(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids, and the character at which each one starts.

        For a text without shields, these are exactly the tokenizer's own ids.
        """
        if not _SURROGATES.search(text):
            encoding = self.tokenizer.encode(text, add_special_tokens=False)
            starts = [start for start, _ in encoding.offsets]
            return np.array(encoding.ids, np.int32), np.array(starts, np.int64)
        ids = []
        starts = []
        done = 0
        for match in [*self._added.finditer(text), None]:
            end = match.start() if match else len(text)
            encoding = self.encode_plain(text[done:end])
            ids += encoding.ids
            starts += [done + start for start, _ in encoding.offsets]
            if match:
                ids.append(self._added_ids[match[0]])
                starts.append(match.start())
                done = match.end()
        return np.array(ids, np.int32), np.array(starts, np.int64)

    def split(self, text: str) -> list[str]:
        """Plain text and added tokens, in turn. The first and the last are text, perhaps empty."""
        return self._added.split(text)

    def encode_plain(self, text: str) -> Encoding:
        """The encoding in which every added token is spelled out, shielded or not."""
        return self._plain.encode(text.translate(self._unshield), add_special_tokens=False)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, special tokens included."""
        return self.tokenizer.decode([int(index) for index in ids], skip_special_tokens=False)

    def token_id(self, token: str) -> int:
        """The id of an added token, such as `<|im_end|>`."""
        return self._added_ids[token]

    def __getstate__(self) -> Tokenizer:
        return self.tokenizer  # Or its vocabulary would be copied twice.

    def __setstate__(self, tokenizer: Tokenizer) -> None:
        Encoder.__init__(self, tokenizer)


def _without_added_tokens(tokenizer: Tokenizer) -> Tokenizer:
    """It shares the vocabulary, so it costs nothing to make."""
    plain = Tokenizer(tokenizer.model)
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(plain, stage, getattr(tokenizer, stage))
    return plain
