"""Repair: the agent edits code, and the repository's tests decide the reward."""
