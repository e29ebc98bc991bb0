"""The terminal that log lines and progress bars share, so that they don't overwrite each other."""

from rich.console import Console

stderr = Console(stderr=True, highlight=False)
