"""Encoded SFT rows on disk, with random access. Memory holds 8 bytes a row."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from pathlib import Path

from codescout_jax.data.packed import digest_input, unpack
from codescout_jax.episodes.records import Episode


class Spool:
    """A list of episodes in a file, and a source for Grain.

    The file has no name, so nothing else can open it and no crash leaves it behind.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # The file stays open for as long as this object lives.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.digest = hashlib.sha256()
        """Of every row's ids and mask, and of nothing else."""

    def append(self, name: str, packed: bytes) -> None:
        """Add a row, as `pack` gave it."""
        for piece in digest_input(packed):
            self.digest.update(piece)
        written = self._file.write(pickle.dumps((name, packed)))
        self._ends.append(self._ends[-1] + written)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Episode:
        start = self._ends[index]
        end = self._ends[index + 1]
        name, packed = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Episode(name, unpack(packed))
