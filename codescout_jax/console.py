"""The terminal that log lines and progress bars share, so that they don't overwrite each other."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.logging import RichHandler

PACKAGES = ("codescout_jax", "sandboxes")

stderr = Console(stderr=True, highlight=False)


def log_handler() -> logging.Handler:
    """One that writes bare messages to standard error."""
    if sys.stderr.isatty():
        return RichHandler(console=stderr, show_path=False, show_time=False, show_level=False)
    return logging.StreamHandler()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Print our log lines meanwhile, unless the program has set up logging of its own."""
    loggers = [logging.getLogger(package) for package in PACKAGES]
    # Not the root's handlers: libraries such as absl add one there, which shows no progress.
    unset = [own for own in loggers if not own.handlers and not own.isEnabledFor(logging.INFO)]
    unset = [logger for logger in unset if logger.level == logging.NOTSET]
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
