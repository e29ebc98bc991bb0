"""Run a policy on tasks and score it."""
