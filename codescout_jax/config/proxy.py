"""The endpoint that outside agents call."""

from pydantic import Field, PositiveFloat

from codescout_jax.config.base import Settings


class ProxySettings(Settings):
    """Served when `env.kind` is `external`. Its key comes from CODESCOUT_PROXY_KEY."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. The traffic is plain HTTP."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any free port."""
    aliases: tuple[str, ...] = ()
    """Model names that agents may ask for, beside `policy` and `model.path`. With none, every name
    is served."""
    max_request_mb: PositiveFloat = 16.0
    """A larger request is refused with 413."""
    max_storage_gb: PositiveFloat = 20.0
    """While the recorded calls take more than this, new ones are refused with 507. Reports are
    still taken."""
