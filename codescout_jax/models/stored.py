"""The tensors in a model's folder: those that transformers would load, checked before any use."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from codescout_jax.errors import CodeScoutError
from codescout_jax.models.config import DecoderConfig
from codescout_jax.models.published import is_passenger, plain_name, unfused
from codescout_jax.models.save import hf_shapes
from codescout_jax.models.source import ModelSource

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"

_EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
_BLOCK_ROWS = 4096
_CURE = "Download or export it again."


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open file, which is read only as far as it is sliced."""

    path: Path
    name: str
    """As the file spells it."""
    view: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """From the file's header."""
        return tuple(self.view.get_shape())

    def read(self, part: Any) -> np.ndarray:
        """A slice of the values. Safetensors has no checksum, so they are looked at here."""
        values = self.view[part]
        if not np.isfinite(values).all():
            raise CodeScoutError(
                f"{self.path} is damaged: {self.name} holds NaN or infinity. {_CURE}"
            )
        return values

    def blocks(self) -> Iterator[np.ndarray]:
        """All of its rows. The first comes alone, since it often settles a question."""
        rows = self.shape[0]
        yield self.view[:1]
        for start in range(1, rows, _BLOCK_ROWS):
            yield self.view[start : min(start + _BLOCK_ROWS, rows)]


@contextmanager
def open_tensors(source: ModelSource) -> Iterator[dict[str, StoredTensor]]:
    """Every tensor of the model, by its usual name. Refuses a folder that holds anything else."""
    expected = hf_shapes(source.config)
    with ExitStack() as files:
        stored = _open_files(source, expected, files)
        if source.config.recurrence:
            stored = _language_model(stored)
        for name in expected.keys() - stored.keys():
            bare = name.removeprefix("model.")  # As in a checkpoint of the decoder alone.
            if bare in stored:
                stored[name] = stored.pop(bare)
        head = stored.pop(_HEAD, None) if source.config.tied_head else None
        if head:
            stored.setdefault(_EMBEDDINGS, head)
        # Old checkpoints hold RoPE's frequencies.
        stored = {name: tensor for name, tensor in stored.items() if "rotary_emb" not in name}
        _check_layout(source.folder, stored, expected)
        _check_not_zeroed(stored, source.config)
        if head:
            _check_tied(source.folder, head, stored[_EMBEDDINGS])
        yield stored


def passenger_tensors(source: ModelSource) -> Iterator[tuple[str, np.ndarray]]:
    """Those of the vision tower and the MTP head, as they are stored."""
    with ExitStack() as files:
        for name, tensor in _open_files(source, (), files).items():
            if is_passenger(name):
                yield name, tensor.view[...]


def _language_model(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {
        name: replace(tensor, view=view)
        for tensor in stored.values()
        if not is_passenger(tensor.name)
        for name, view in unfused(plain_name(tensor.name), tensor.view).items()
    }


def _open_files(
    source: ModelSource, expected: Collection[str], files: ExitStack
) -> dict[str, StoredTensor]:
    entry = _entry_file(source)
    places = _read_index(entry) if entry.suffix == ".json" else {}
    paths = [source.folder / name for name in sorted(set(places.values()))] or [entry]
    stored: dict[str, StoredTensor] = {}
    for path in paths:
        if not path.is_file():
            raise CodeScoutError(f"{path} is missing, and {entry.name} names it. {_CURE}")
        try:
            file = files.enter_context(safe_open(path, framework="numpy"))
        except (SafetensorError, OSError) as error:
            raise CodeScoutError(f"{path} is damaged or unreadable ({error}). {_CURE}") from error
        names = file.keys()
        repeated = sorted(stored.keys() & names)
        if repeated:
            logger.warning(
                "%s holds %d tensors that an earlier shard holds too, such as %s. "
                "As in transformers, the later shard's are used.",
                path,
                len(repeated),
                repeated[0],
            )
        stored |= {name: StoredTensor(path, name, file.get_slice(name)) for name in names}
    absent = [
        name for name in places if name not in stored and (name in expected or is_passenger(name))
    ]
    if absent:
        name = absent[0]
        raise CodeScoutError(
            f"{source.folder / places[name]} lacks {name}, which {entry.name} puts there. {_CURE}"
        )
    unused = sorted(path.name for path in {*source.folder.glob("*.safetensors")} - {*paths})
    if unused:
        logger.warning(
            "The weights are those of %s. Not loaded from its folder: %s.", entry, ", ".join(unused)
        )
    return stored


def _entry_file(source: ModelSource) -> Path:
    """The one file of weights, or the index of several, in transformers' order of preference."""
    folder = source.folder
    named = source.hf_config("float32").get("transformers_weights")
    if named:
        if not (_is_inside(named) and (folder / named).is_file()):
            raise CodeScoutError(
                f"{folder / 'config.json'} sets transformers_weights to {named!r}, "
                "which is no file in that folder. Put the file there, or remove the setting."
            )
        return folder / named
    for name in ("model.safetensors", INDEX):
        if (folder / name).is_file():
            return folder / name
    if any(folder.glob("*-of-*.safetensors")):
        raise CodeScoutError(
            f"{folder / INDEX} is missing, so nothing says which shards are the model. {_CURE}"
        )
    raise CodeScoutError(
        f"{folder} holds neither model.safetensors nor {INDEX}. "
        "Download the weights, or save them as safetensors: other formats are not read."
    )


def _read_index(path: Path) -> dict[str, str]:
    """Each tensor's file."""
    try:
        index = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CodeScoutError(f"{path} is not valid JSON ({error}). {_CURE}") from error
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and places and all(map(_is_inside, places.values()))):
        raise CodeScoutError(
            f"{path} has no weight_map from tensors to files in its folder. {_CURE}"
        )
    return places


def _is_inside(name: Any) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _check_layout(
    folder: Path, stored: dict[str, StoredTensor], expected: Mapping[str, tuple[int, ...]]
) -> None:
    shared = expected.keys() & stored.keys()
    for problem, names in (
        ("lacks", expected.keys() - stored.keys()),
        ("has no use for", stored.keys() - expected.keys()),
        ("has the wrong shape for", {one for one in shared if stored[one].shape != expected[one]}),
    ):
        if names:
            name = min(names)
            place = f" in {stored[name].path.name}" if name in stored else ""
            raise CodeScoutError(
                f"The model in {folder} {problem} {len(names)} tensors, such as {name}{place}. "
                f"Its weights are incomplete, or do not match its config.json. {_CURE}"
            )
    for tensor in stored.values():
        if tensor.view.get_dtype() not in _FLOAT_TYPES:
            raise CodeScoutError(
                f"{tensor.path} stores {tensor.name} as {tensor.view.get_dtype()}. "
                "Use a checkpoint that is not quantized."
            )


def _check_not_zeroed(stored: dict[str, StoredTensor], config: DecoderConfig) -> None:
    """A download that broke off can leave a file with its header, its full size, and zeros."""
    zeroed = [name for name, tensor in stored.items() if not any(map(np.any, tensor.blocks()))]
    if config.centred_norms:  # Such a norm starts at zero.
        zeroed = [name for name in zeroed if "norm" not in name or "linear_attn" in name]
    for name in zeroed:
        if name in (_EMBEDDINGS, _HEAD) or "norm" in name:
            raise CodeScoutError(f"{stored[name].path} is damaged: {name} is all zeros. {_CURE}")
    if zeroed:  # A projection may be zero by design, as in a layer that was added to a model.
        logger.warning(
            "%d tensors are all zeros, such as %s in %s. "
            "Unless that is by design, download or export the file again.",
            len(zeroed),
            zeroed[0],
            stored[zeroed[0]].path,
        )


def _check_tied(folder: Path, head: StoredTensor, embeddings: StoredTensor) -> None:
    """Transformers 5 would use such a head, and 4 and SGLang would not, so the user must choose."""
    if head is embeddings:
        return
    is_copy = head.shape == embeddings.shape and all(
        map(np.array_equal, head.blocks(), embeddings.blocks())
    )
    if not is_copy:
        raise CodeScoutError(
            f"{head.path} holds an {_HEAD} that differs from the embeddings, but "
            f"{folder / 'config.json'} ties the two. To use that head, set tie_word_embeddings to "
            f"false there. To use the embeddings, remove {_HEAD} from the weights."
        )
