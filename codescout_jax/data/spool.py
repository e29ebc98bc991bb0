"""Encoded SFT rows on disk, with random access. Memory holds 8 bytes a row."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import Any

from codescout_jax.episodes.records import Episode
from codescout_jax.episodes.store import decode_calls, encode_calls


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

    def append(self, episode: Episode) -> None:
        """Only the name and the calls are kept."""
        calls: list[dict[str, Any]] = [call | {"text": ""} for call in encode_calls(episode.calls)]
        for turn, call in enumerate(calls):
            rest = call["prompt_rest"]
            sampled = call["sampled"]
            sizes = (turn, call["parent"], call["shared"], len(rest), len(sampled))
            self.digest.update(repr(sizes).encode() + rest.tobytes() + sampled.tobytes())
        written = self._file.write(pickle.dumps((episode.task_id, calls)))
        self._ends.append(self._ends[-1] + written)
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Episode:
        start = self._ends[index]
        end = self._ends[index + 1]
        name, calls = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return Episode(name, decode_calls(calls))
