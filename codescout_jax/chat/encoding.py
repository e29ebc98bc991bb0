"""Text to ids, such that what a tool printed can never become a control token.

Untrusted text is *shielded* before the template sees it: the first character of anything that spells a control token
is swapped for a lone surrogate, which no real text holds. Lengths don't change, so offsets stay true. `encode` swaps it
back and spells those characters out as ordinary tokens.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_SURROGATES = re.compile("[\ud800-\udfff]")


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


class Encoder:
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
        self._unshield = str.maketrans(
            {shield: initial for initial, shield in self._shields.items()}
        )

    def shield(self, text: str, *, tags: bool = False) -> str:
        """Disarm special tokens such as `<|im_end|>`; with `tags`, also `<tool_call>` and its like."""
        pattern = self._markup if tags else self.special
        return pattern.sub(
            lambda match: self._shields[match[0][0]] + match[0][1:], _SURROGATES.sub("\ufffd", text)
        )

    def encode(self, text: str) -> NDArray[np.int32]:
        if _SURROGATES.search(text):
            return self.encode_with_offsets(text)[0]
        return np.array(
            self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32
        )

    def encode_with_offsets(self, text: str) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The ids, and the character at which each one starts. Without shields, exactly the tokenizer's own ids."""
        if not _SURROGATES.search(text):
            encoding = self._tokenizer.encode(text, add_special_tokens=False)
            return np.array(encoding.ids, np.int32), np.array(
                [start for start, _ in encoding.offsets], np.int64
            )
        ids, starts, done = [], [], 0
        for match in [*self._added.finditer(text), None]:
            between = text[done : match.start() if match else None].translate(self._unshield)
            encoding = self._plain.encode(between, add_special_tokens=False)
            ids += encoding.ids
            starts += [done + start for start, _ in encoding.offsets]
            if match:
                ids.append(self._added_ids[match[0]])
                starts.append(match.start())
                done = match.end()
        return np.array(ids, np.int32), np.array(starts, np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(index) for index in ids], skip_special_tokens=False)

    def token_id(self, token: str) -> int:
        return self._added_ids[token]

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer.from_str(
            json.dumps(json.loads(self._tokenizer.to_str()) | {"added_tokens": []})
        )
