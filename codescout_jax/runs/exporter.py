"""Write a run's model where vLLM, SGLang, transformers and PEFT can load it."""

import logging
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from codescout_jax.config.saving import ExportSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing_folder
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.hf_folder import adapter_tensors, write_adapter, write_model
from codescout_jax.models.save import hf_tensors
from codescout_jax.models.source import PROCESSOR_FILES, TOKENIZER_FILES, ModelSource
from codescout_jax.runs.agent_settings import FILE_NAME, write_agent_settings
from codescout_jax.runtime import hosts

logger = logging.getLogger(__name__)

_OWN_FILES = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_)?model[-\w]*\.safetensors(\.index\.json)?"
)


@dataclass(frozen=True)
class Exporter:
    """Every host makes each call; only the first writes."""

    settings: ExportSettings
    source: ModelSource
    agent_settings: dict[str, Any]

    def write(self, model: Decoder, step: int, folder: Path) -> None:
        """Replaces `folder`, whole or not at all."""
        settings = self.settings
        tensors = adapter_tensors(model) if settings.adapter else hf_tensors(model, settings.dtype)
        failure: Exception | None = None
        if hosts.is_leader():
            try:
                check_replaceable(folder, self.source)
                with replacing_folder(folder) as draft:
                    if settings.adapter:
                        write_adapter(draft, self.source, tensors)
                    else:
                        write_model(draft, self.source, tensors, settings.dtype)
                    write_agent_settings(draft, self.agent_settings, step)
            except (CodeScoutError, OSError, SafetensorError) as error:
                failure = error
        deque(
            tensors, maxlen=0
        )  # Gathering them is a collective, which a failed writer must see through too.

        def report() -> None:
            if failure:
                raise CodeScoutError(
                    f"Step {step} was not exported to {folder}: {failure}"
                ) from failure
            logger.info("Exported step %d to %s.", step, folder)

        hosts.from_leader(report)


def check_replaceable(folder: Path, source: ModelSource) -> None:
    """An export replaces its whole folder, so that must hold an earlier export or nothing."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise CodeScoutError(f"{folder} is a file. An export needs a folder.")
    if folder.resolve() == source.folder.resolve():
        raise CodeScoutError(
            f"{folder} is the model that this run started from. Export to another folder."
        )
    names = {path.name for path in folder.iterdir()}
    if FILE_NAME in names:
        names -= {FILE_NAME, *TOKENIZER_FILES, *PROCESSOR_FILES}
        names = {name for name in names if not _OWN_FILES.fullmatch(name)}
    if names:
        raise CodeScoutError(
            f"{folder} holds {min(names)}, which no export wrote. Move it, or use another folder."
        )
