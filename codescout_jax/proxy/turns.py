"""A prompt's turns as ids. An agent sends its whole history each time, but it is encoded once."""

import hashlib
import threading
from collections import OrderedDict

from codescout_jax.chat.template import Chat
from codescout_jax.episodes.records import Ids

MAX_BYTES = 2**28
_ENTRY_BYTES = 400  # What Python needs for an entry, beside its ids.


class TurnEncoder:
    """Keeps the ids of the turns that were used last. Safe across threads."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._known: OrderedDict[bytes, Ids] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[Ids]:
        """The ids of a shielded text, cut after each end token. The last piece has none.

        No token spans a special one, so the pieces add up to the ids of the whole text.
        """
        end = self._chat.end_token
        *closed, last = text.split(end)
        # Each piece gets the end token before it too, as a tokenizer may treat a start differently.
        pieces = [f"{end}{piece}{end}" for piece in closed] + [end + last]
        pieces[0] = pieces[0].removeprefix(end)
        first, *later = map(self._ids, pieces)
        return [first, *(ids[1:] for ids in later)]

    def _ids(self, piece: str) -> Ids:
        key = hashlib.sha256(piece.encode(errors="surrogatepass")).digest()
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        ids = self._chat.encoder.encode(piece)
        with self._lock:
            if key not in self._known:
                self._known[key] = ids
                self._bytes += ids.nbytes + _ENTRY_BYTES
            while self._bytes > MAX_BYTES:
                _, oldest = self._known.popitem(last=False)
                self._bytes -= oldest.nbytes + _ENTRY_BYTES
        return ids
