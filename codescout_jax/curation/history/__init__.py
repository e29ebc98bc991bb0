"""Tasks from the fixes in a git history. Start at `mining.py`; docs/tasks.md has the rules."""
