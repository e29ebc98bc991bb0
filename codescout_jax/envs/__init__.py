"""Environments: the prompts, tools and rewards of one kind of task."""
