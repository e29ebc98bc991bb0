"""An encoded conversation as bytes, which hold each prefix that its turns share once.

They are 32-bit integers: the number of turns; each turn's parent, shared ids, further prompt ids
and trained ids, as counts; and then those further and trained ids, turn after turn.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from codescout_jax.data.encoding import Chain
from codescout_jax.episodes.records import Call, Ids
from codescout_jax.episodes.store import encode_calls

_COUNTS = 4


def pack(chains: Sequence[Chain]) -> bytes:
    """One chain takes time in proportion to its length."""
    counts = []
    if len(chains) == 1:
        done = 0
        for turn, (first, stop) in enumerate(chains[0].spans):
            counts.append((turn - 1, done, first - done, stop - first))
            done = stop
        pieces = [chains[0].ids[:done]]
    else:
        pieces = []
        for call in encode_calls([call for chain in chains for call in chain.calls()]):
            own = [call["prompt_rest"], call["sampled"]]
            counts.append((call["parent"], call["shared"], len(own[0]), len(own[1])))
            pieces += own
    return np.concatenate([[len(counts)], *counts, *pieces], dtype=np.int32).tobytes()


def unpack(packed: bytes) -> list[Call]:
    """The turns. Those of a chain are views of one array."""
    calls: list[Call] = []
    wholes: list[Ids] = []
    ids = _ids(packed).copy()
    end = 0
    is_chain = True
    for turn, (parent, shared, further, trained) in enumerate(_counts(packed)):
        start = end
        end += further + trained
        is_chain = is_chain and parent == turn - 1 and shared == start
        whole = ids[:end] if is_chain else np.concatenate([wholes[parent][:shared], ids[start:end]])
        wholes.append(whole)
        calls.append(Call.demonstration(whole[: shared + further], whole[shared + further :]))
    return calls


def trained_tokens(packed: bytes, max_tokens: int) -> tuple[int, int]:
    """How many stand within the first `max_tokens` of their context, and how many after them."""
    kept = 0
    total = 0
    for _, shared, further, trained in _counts(packed):
        kept += min(max(max_tokens - shared - further, 0), trained)
        total += trained
    return kept, total - kept


def digest_input(packed: bytes) -> Iterator[bytes]:
    """The ids and the mask, in the form whose digest checkpoints hold."""
    ids = _ids(packed)
    end = 0
    for turn, (parent, shared, further, trained) in enumerate(_counts(packed)):
        start = end
        end += further + trained
        yield repr((turn, parent, shared, further, trained)).encode() + ids[start:end].tobytes()


def _counts(packed: bytes) -> list[list[int]]:
    numbers = np.frombuffer(packed, np.int32)
    return numbers[1 : 1 + _COUNTS * numbers[0]].reshape(-1, _COUNTS).tolist()


def _ids(packed: bytes) -> Ids:
    numbers = np.frombuffer(packed, np.int32)
    return numbers[1 + _COUNTS * numbers[0] :]
