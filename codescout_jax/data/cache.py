"""Encoded conversations, kept between runs under a digest of their content.

Each process appends to a file of its own, so hosts and runs need no lock, and one that is killed
loses only its last row. A record is a key, a length, a checksum and the packed row.
"""

import hashlib
import json
import logging
import os
import struct
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from codescout_jax.chat.template import Chat
from codescout_jax.data import encoding, packed
from codescout_jax.data.encoding import Written

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_BYTES = 10 * 2**30
_SUFFIX = f".rows{FORMAT_VERSION}"
_HEADER = struct.Struct("<32sQI")


def content_key(written: Written) -> bytes:
    """Equal for conversations that are encoded alike, wherever they come from."""
    content = [written.messages, written.tools, written.history]
    return hashlib.sha256(json.dumps(content, default=repr).encode()).digest()


class RowCache:
    """The rows that one tokenizer and template have encoded."""

    def __init__(self, root: Path, chat: Chat) -> None:
        digest = hashlib.sha256(chat.digest())
        for module in (encoding, packed):  # No stale row outlives a change of the code.
            digest.update(Path(str(module.__file__)).read_bytes())
        self._root = root
        self._folder = root / digest.hexdigest()[:32]
        self._own = self._folder / f"{time.time_ns()}-{uuid.uuid4().hex}{_SUFFIX}"
        self._places: dict[bytes, tuple[Path, int]] = {}
        self._used = {self._own}
        self._damaged = 0
        self._can_write = True
        try:
            for path in sorted(self._folder.glob(f"*{_SUFFIX}")):  # A newer copy wins.
                self._list(path)
        except OSError as error:
            logger.warning("Can't read all encoded rows, so some are encoded again: %s.", error)

    def get(self, key: bytes) -> bytes | None:
        """None if the row is absent or damaged."""
        if key not in self._places:
            return None
        path, start = self._places[key]
        with suppress(OSError, struct.error), path.open("rb") as file:  # It is counted below.
            file.seek(start)
            _, size, checksum = _HEADER.unpack(file.read(_HEADER.size))
            row = file.read(size)
            if row and zlib.crc32(row) == checksum:
                self._used.add(path)
                return row
        self._damaged += 1
        return None

    def put(self, key: bytes, row: bytes) -> None:
        """A folder that can't be written costs a warning, not the run."""
        if not self._can_write:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._own.open("ab") as file:
                start = file.tell()
                file.write(_HEADER.pack(key, len(row), zlib.crc32(row)) + row)
            self._places[key] = (self._own, start)
        except OSError as error:
            self._can_write = False
            logger.warning(
                "Can't keep encoded rows in %s (%s), so a resume will encode them again. "
                "Set repos.cache_dir to a writable folder with space.",
                self._root,
                error.strerror,
            )

    def close(self) -> None:
        """Report damage, and delete the least recently used files that are over `MAX_BYTES`."""
        if self._damaged:
            logger.warning(
                "%d rows in %s were damaged, and were encoded again.", self._damaged, self._folder
            )
        try:
            for path in filter(Path.exists, self._used):
                os.utime(path)
            files = {path: path.stat() for path in self._root.glob(f"*/*{_SUFFIX}")}
            total = 0
            for path in sorted(files, key=lambda path: -files[path].st_mtime):
                total += files[path].st_size
                if total > MAX_BYTES and path not in self._used:
                    path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("Can't clear old encoded rows out of %s: %s.", self._root, error)

    def _list(self, path: Path) -> None:
        """Up to the first record that isn't whole: its writer was killed, or is still at work."""
        length = path.stat().st_size
        start = 0
        with path.open("rb", buffering=0) as file:
            while start + _HEADER.size <= length:
                key, size, _ = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, start))
                end = start + _HEADER.size + size
                if not size or end > length:
                    return
                self._places[key] = (path, start)
                start = end
