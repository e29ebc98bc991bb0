"""Text to ids, such that what a tool printed can never become a control token.

Untrusted text is *shielded* before the template sees it: the first character of anything that
spells a control token is swapped for a lone surrogate, which no real text holds. Lengths don't
change, so offsets stay true. `encode` swaps it back and spells those characters out as ordinary
tokens.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_SURROGATES = re.compile("[\ud800-\udfff]")
_MATCHES_NOTHING = "(?!)"


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


class Encoder:
    """A tokenizer that tells the template's control tokens from text which only spells them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        added = tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: index for index, token in added.items()}
        self._added = _any_of(self._added_ids)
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
        text = _SURROGATES.sub("\ufffd", text)
        return pattern.sub(lambda match: self._shields[match[0][0]] + match[0][1:], text)

    def encode(self, text: str) -> NDArray[np.int32]:
        """The ids of `text`. A shielded control token is spelled out in ordinary tokens."""
        if _SURROGATES.search(text):
            return self.encode_with_offsets(text)[0]
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def encode_with_offsets(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids, and the character at which each one starts.

        For a text without shields, these are exactly the tokenizer's own ids.
        """
        if not _SURROGATES.search(text):
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
            starts = [start for start, _ in encoding.offsets]
            return np.array(encoding.ids, np.int32), np.array(starts, np.int64)
        ids = []
        starts = []
        done = 0
        for match in [*self._added.finditer(text), None]:
            end = match.start() if match else len(text)
            between = text[done:end].translate(self._unshield)
            encoding = self._plain.encode(between, add_special_tokens=False)
            ids += encoding.ids
            starts += [done + start for start, _ in encoding.offsets]
            if match:
                ids.append(self._added_ids[match[0]])
                starts.append(match.start())
                done = match.end()
        return np.array(ids, np.int32), np.array(starts, np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, special tokens included."""
        return self._tokenizer.decode([int(index) for index in ids], skip_special_tokens=False)

    def token_id(self, token: str) -> int:
        """The id of an added token, such as `<|im_end|>`."""
        return self._added_ids[token]

    @cached_property
    def _plain(self) -> Tokenizer:
        """The same tokenizer without its added tokens, so that it spells them out."""
        definition = json.loads(self._tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(definition | {"added_tokens": []}))
