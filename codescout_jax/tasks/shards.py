"""From the name of a data source to its files.

Splits are told from file names here, because `datasets` takes seconds to import, and joins files
that must stay apart: `python/train` with `java/train`, and `dev` with `validation`.
"""

import re
from collections import defaultdict
from pathlib import Path

from codescout_jax.errors import CodeScoutError

_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?::(?P<split>[\w./-]+))?"
)
_SPLIT_IN_FILE_NAME = re.compile(
    r"(.+?)-\d{5}-of-\d{5}|(?:.*?[_.-])??(train|validation|valid|val|dev|test)(?![a-z])"
)


def find_files(source: str) -> list[Path]:
    """The files of a path, of `FOLDER:SPLIT`, or of `OWNER/NAME[@REVISION][:SPLIT]`.

    A local path wins over a hub data set of the same name.
    """
    if not source.strip():
        raise CodeScoutError(
            "The name of the data is empty. Give a file, a folder or a hub data set."
        )
    path = Path(source).expanduser()
    if path.exists():
        return _files_of_split(path, None, source) if path.is_dir() else [path]
    folder, _, split = str(path).rpartition(":")
    if folder and Path(folder).is_dir():
        return _files_of_split(Path(folder), split, folder)
    hub = _HUB_NAME.fullmatch(source)
    if not hub or hub["name"].endswith(_SUFFIXES):
        raise CodeScoutError(
            f"{source} does not exist. Give a file, a folder, or a hub data set as OWNER/NAME."
        )
    snapshot = _download(hub["name"], hub["revision"], hub["split"])
    return _files_of_split(snapshot, hub["split"], hub["name"])


def _download(name: str, revision: str | None, split: str | None) -> Path:
    import huggingface_hub

    stem = f"*{split.rpartition('/')[2]}*" if split else "*"
    patterns = [stem + suffix for suffix in _SUFFIXES]
    try:
        folder = huggingface_hub.snapshot_download(
            name, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise CodeScoutError(
            f"{name} is not a local path, and the hub did not give a data set of that name: "
            f"{cause} Check the name and the network, and HF_TOKEN if it is private."
        ) from error
    return Path(str(folder))


def _files_of_split(folder: Path, split: str | None, name: str) -> list[Path]:
    splits: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.rglob("*"), key=_numbers_in_order):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in relative.parts)
        holds_rows = path.name.endswith(_SUFFIXES) and path.name not in _METADATA
        if holds_rows and not is_hidden and path.is_file():
            splits[_split_of(relative)].append(path)
    if not splits:
        of_split = f" of a split {split!r}" if split else ""
        raise CodeScoutError(f"{name} has no parquet or JSON files{of_split}.")
    if split in splits:
        return splits[split]
    chosen = [key for key in splits if not split or key.endswith(f"/{split}")]
    if len(chosen) != 1:
        problem = "has several splits" if chosen else f"has no split '{split}'"
        raise CodeScoutError(
            f"{name} {problem}. Name one as {name}:SPLIT, from: {', '.join(sorted(splits))}."
        )
    return splits[chosen[0]]


def _split_of(path: Path) -> str:
    """`data/test-00000-of-00002.parquet` is in `test`; `py/train/0.parquet` is in `py/train`."""
    parts = [part for part in path.parent.parts if part != "data"]
    match = _SPLIT_IN_FILE_NAME.match(path.name)
    if match:
        in_name = match[1] or match[2]
        if parts[-1:] != [in_name]:
            parts.append(in_name)
    return "/".join(parts) or "default"


def _numbers_in_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.as_posix())
