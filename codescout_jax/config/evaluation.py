"""What `codescout eval` adds. It plays `data.validation`, as the `validation` section says."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from codescout_jax.config.base import DECIDES_SCORE, Settings

ENDPOINT_KEY = "CODESCOUT_ENDPOINT_KEY"


class EvalSettings(Settings):
    """For `codescout eval` alone."""

    dir: Path | None = None
    """Where results go, in a subfolder for each model or checkpoint. By default, `eval` in
    `run_dir`."""
    checkpoint: NonNegativeInt | Literal["latest", "all"] | None = None
    """A run's step, `latest` or `all`; 0 is the model it started from. By default, the latest if
    there is a run."""
    limit: PositiveInt | None = None
    """Evaluate a random sample of this many tasks, always the same one."""
    rollouts: PositiveInt = 1
    """Episodes of each task. A task's score is their mean."""
    fit_context: bool = False
    """Play a model with fewer positions than `rollout.context` at its own limit, with a warning,
    not an error."""
    endpoint: str | None = None
    """An OpenAI-compatible base URL, such as `http://localhost:8000/v1`. `model.path` is the name
    of its model."""
    endpoint_args: Annotated[dict[str, Any], DECIDES_SCORE] = Field(default_factory=dict)
    """More fields for each request to the endpoint. A null removes the field."""

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must look like http://HOST:PORT/v1")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise ValueError(f"it holds no credentials or query; a key goes in {ENDPOINT_KEY}")
        return url.rstrip("/").removesuffix("/chat/completions")
