"""Tasks from the fixes in a git history. `mining.py` tells the story; docs/git-tasks.md has the rules."""
