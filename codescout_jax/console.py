"""What we print: tables, and the log lines and progress bars that share standard error."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import StringIO

from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table
from rich.text import Text

PACKAGES = ("codescout_jax", "sandboxes")

_UNLIMITED_WIDTH = 1_000_000
# Control characters but for tab and newline, marks that reorder text, and halves of characters.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

stderr = Console(stderr=True, highlight=False)
"""Log lines and progress bars both go through it, so that they don't overwrite each other."""


def printable(text: str) -> str:
    """The text with whatever a terminal would obey spelled out, as in `\\x1b[2J`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_table(
    rows: Sequence[Sequence[str | Text]], *, align_right: bool = False, wrap: bool = False
) -> str:
    """The rows in columns, for standard output. `align_right` is for all columns but the first.

    A cell is never read as markup, and never cut. Only a terminal shows its style.
    `wrap` fits the table to a terminal. It is for prose, since it would break numbers apart.
    """
    table = Table(box=None, show_header=False, padding=(0, 3, 0, 0), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    for index, column in enumerate(table.columns):
        column.justify = "right" if align_right and index > 0 else "left"
        column.overflow = "fold"

    text = StringIO()
    is_terminal = sys.stdout.isatty()
    width = None if wrap and is_terminal else _UNLIMITED_WIDTH
    Console(file=text, force_terminal=is_terminal, force_jupyter=False, width=width).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def log_handler() -> logging.Handler:
    """A handler that writes bare messages to standard error."""
    handler: logging.Handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler = RichHandler(console=stderr, show_path=False, show_time=False, show_level=False)
    handler.setFormatter(_PrintableFormatter())
    return handler


class _PrintableFormatter(logging.Formatter):
    """Log lines quote tasks, tools and models."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print our log lines meanwhile, unless the program has set up logging of its own."""
    loggers = [logging.getLogger(package) for package in PACKAGES]
    unset = [logger for logger in loggers if _is_unset(logger)]
    handler = log_handler()
    for logger in unset:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger in unset:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True


def _is_unset(logger: logging.Logger) -> bool:
    # The root's handlers don't count: libraries such as absl add one, which shows no progress.
    has_own_setup = bool(logger.handlers) or logger.level != logging.NOTSET
    return not has_own_setup and not logger.isEnabledFor(logging.INFO)
