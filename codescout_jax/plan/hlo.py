"""Read a compiled program's text: what crosses between devices, and which kernels it calls."""

import math
import re
from dataclasses import dataclass

_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) "
    r"(?P<kind>all-gather|reduce-scatter|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    r"(?:.*?channel_id=(?P<channel>\d+))?"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNEL = re.compile(r'custom_call_target="(?:mosaic_gpu\w*|tpu_custom_call|[^"]*triton[^"]*)"')
_ORIGIN = re.compile(r'op_name="([^"]*)"')


@dataclass(frozen=True)
class Collective:
    """All of a program's operations of one kind, such as all-gather, that cross devices."""

    kind: str
    count: int
    """In the program's text, where the loop over layers stands once."""
    largest: str
    """The type and shape of the largest array that one of them leaves on a device."""
    largest_bytes: int


def collectives(hlo: str) -> list[Collective]:
    """One summary for each kind that the program has, in the order of their names."""
    # The TPU compiler writes one collective again in each fusion that it overlaps with.
    found = {
        (match["kind"], match["channel"] or match.start(), max(_arrays(match["result"])))
        for match in _COLLECTIVE.finditer(hlo)
    }
    summary = []
    for kind in sorted({kind for kind, _, _ in found}):
        arrays = [array for own, _, array in found if own == kind]
        largest_bytes, largest = max(arrays)
        summary.append(Collective(kind, len(arrays), largest, largest_bytes))
    return summary


def kernel_calls(hlo: str) -> list[str]:
    """For each call of a Mosaic or Triton kernel, the path of JAX operations that it came from."""
    origins = [_ORIGIN.search(line) for line in hlo.splitlines() if _KERNEL.search(line)]
    return [origin[1] for origin in origins if origin]


def _arrays(result: str) -> list[tuple[int, str]]:
    """The bytes and the text, such as `bf16[8,8]`, of each array in an operation's result."""
    arrays = []
    for match in _ARRAY.finditer(result):
        elements = math.prod(int(size) for size in match[3].split(",") if size)
        bits = int(match[2] or 8)  # A `pred` takes a byte.
        arrays.append((elements * bits // 8, match[0]))
    return arrays
