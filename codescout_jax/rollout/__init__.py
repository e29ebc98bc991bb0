"""Play episodes: the agent loop, its policies and the scheduler."""
