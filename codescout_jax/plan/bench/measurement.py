"""What a case finds. This imports no JAX, since the process that prints it must not."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Measurement:
    """The time that some tokens took."""

    tokens: int
    seconds: float
    flops: float
    """The useful ones, without padding or recomputation."""
    details: dict[str, float | str] = field(default_factory=dict)
    """More to report, such as `kernel_error`."""
